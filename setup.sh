#!/usr/bin/env bash
# ./setup.sh          install everything into .venv, MONAI Label included
# ./setup.sh demo     install, then segment a simulated CT, MRI and DCE series
# ./setup.sh review   install, then review a simulated study in the browser
# ./setup.sh serve    install, then serve the demo studies through MONAI Label
# ./setup.sh test     install, lint, type-check and test
# ./setup.sh slicer   install 3D Slicer's core (over 1 GB) into .venv-slicer, and test its plugin against the server
set -euo pipefail
cd "$(dirname "$0")"
export PIP_DISABLE_PIP_VERSION_CHECK=1
bin="$PWD/.venv/bin"

# Runs pip unless these arguments were already installed from these very files.
install() {
    local stamp
    stamp=".venv/installed-$({ echo "$PWD $*"; cat pyproject.toml requirements*.txt; } | cksum | cut -d' ' -f1)"
    [ -e "$stamp" ] && return
    echo "Installing $*"
    "$bin/python" -m pip install --quiet "$@"
    touch "$stamp"
}

install_product() {
    if [ ! -x "$bin/python" ]; then
        "${PYTHON:-$(command -v python3.11 || command -v python3)}" -m venv .venv
    fi
    install -r requirements.txt -e .
}

install_label() {
    install -r requirements.txt -r requirements-label.txt
    install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
}

simulate_demo() {
    [ -e demo/ct/cases.csv ] || "$bin/renalkit" simulate ct --out demo/ct --seed 7 --kidney-ml 700
    [ -e demo/mri/cases.csv ] || "$bin/renalkit" simulate mri --out demo/mri --seed 7 --kidney-ml 700
    [ -e demo/dce/cases.csv ] || "$bin/renalkit" simulate dce --out demo/dce --seed 7
}

case "${1:-install}" in
install)
    install_product
    install_label
    echo "Installed. Run: source .venv/bin/activate"
    ;;
demo)
    install_product
    simulate_demo
    "$bin/renalkit" segment-ct demo/ct/image.nii.gz --outline demo/ct/outline.nii.gz --out demo/ct_result \
        --age-years 40 --height-m 1.8 --typical yes
    echo
    "$bin/renalkit" segment demo/mri/image.nii.gz --out demo/mri_result --age-years 40 --height-m 1.8 --typical yes
    echo
    "$bin/renalkit" segment-dce demo/dce/image.nii.gz --out demo/dce_result
    ;;
review)
    install_product
    [ -e demo/study/cases.csv ] || "$bin/python" -m renalkit.cohort.demo demo/study
    "$bin/renalkit" cohort demo/study/cases.csv --out demo/study_results
    exec "$bin/renalkit" review demo/study_results "${@:2}"
    ;;
serve)
    install_product
    install_label
    simulate_demo
    mkdir -p demo/studies
    for file in ct/image.nii.gz mri/image.nii.gz dce/image.nii.gz dce/image.json; do
        [ -e "demo/studies/${file/\/image/}" ] || cp "demo/$file" "demo/studies/${file/\/image/}"
    done
    exec "$bin/renalkit" serve --studies demo/studies "${@:2}"
    ;;
test)
    install_product
    install_label
    install -r requirements.txt -r requirements-dev.txt
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    DENO_NO_UPDATE_CHECK=1 "$bin/deno" lint --quiet
    DENO_NO_UPDATE_CHECK=1 "$bin/deno" fmt --check --quiet
    "$bin/mypy"
    "$bin/lint-imports"
    # Two files of tests run at once, so the numerical libraries' own threads would only get in each other's way.
    OMP_NUM_THREADS=1 "$bin/pytest" --numprocesses 2 --dist loadfile "${@:2}"
    ;;
slicer)
    install_product
    install_label
    install -r requirements.txt -r requirements-dev.txt
    [ -x .venv-slicer/bin/python ] || "$bin/python" -m venv .venv-slicer
    .venv-slicer/bin/python -m pip install --quiet -r requirements-slicer.txt
    RENALKIT_SLICER_PYTHON="$PWD/.venv-slicer/bin/python" "$bin/pytest" tests/slicer "${@:2}"
    ;;
*)
    sed -n '2,7s/^# //p' "$(basename "$0")" >&2
    exit 2
    ;;
esac
