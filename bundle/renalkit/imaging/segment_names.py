"""Classification of segments by name."""

import re
import unicodedata
from enum import Enum, auto
from itertools import filterfalse

from renalkit.imaging.geometry import LEFT, RIGHT

# A boundary between camel-case words, or after a Chinese or Japanese side prefix.
WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[左右])")
WORD_PATTERN = re.compile(r"[^\W\d_]+|\ufffd+|\?{2,}")  # Letters of any script, or what a lossy encoding left of them.
LATIN_WORD_PATTERN = re.compile(r"[a-z\u00df-\u024f]+")


def split_words(name: str) -> set[str]:
    """Return the words of a segment name, in lower case and without diacritics. The patterns below match such words."""
    unaccented = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", name)))
    separated = WORD_BOUNDARY_PATTERN.sub(" ", unicodedata.normalize("NFC", unaccented))
    return {word.lower() for word in WORD_PATTERN.findall(separated)}


SIDE_WORDS = {
    RIGHT: split_words("right r rt rk rechts rechte rechter droit derecho destro dx правая 右 우측 오른쪽"),
    LEFT: split_words("left l lt lk links linke linker gauche izquierdo sinistro sx левая 左 좌측 왼쪽"),
}
KIDNEY_PATTERN = re.compile(r"\w*kidneys?\w*|kid|rk|lk|tkv|(ad)?pkd", re.ASCII)
TRANSLATED_KIDNEY_PATTERN = re.compile(r"nieren?|nier|reins?|rinon(es)?|ren[ei]|почк[аи]|腎[臓臟]?|肾脏?|신장|콩팥")
# Abbreviations for a side, and "whole". They are ambiguous unless the name also has a translated word for kidney.
TRANSLATED_MODIFIERS = split_words("re li d g dt dr dro ga der dcho izq izdo i sn sin gesamt")
TISSUE_WORDS = split_words("parenchyma cortex medulla pyramid pyramids")
CYST_WORDS = split_words("cyst cysts cystic exophytic zyste zysten kyste kystes quiste quistes cisti")
MASS_WORDS = split_words(
    "mass masses tumor tumors tumour tumours tumeur tumore lesion lesions neoplasm cancer carcinoma rcc gtv"
)
# Words from editors' default segment names, and other words that do not indicate a category.
GENERIC_WORDS = split_words(
    "segment segmentation seg label mask roi region outline contour tissue organ new whole total renal reader"
)
# A trailing clause that lists what a segment includes or excludes, and does not determine its category.
QUALIFIER_PATTERN = re.compile(
    r"(?<![a-z])(with|without|incl|including|excl|excluding|plus|minus|and|no)(?![a-z]).*|\+.*", re.IGNORECASE
)
# Non-kidney structures that are named after the kidney, or that can contain cysts and masses.
NON_KIDNEY_PATTERN = re.compile(
    r"arter\w*|veins?|venous|vessels?|vascula\w*|pelv[ie]s|sinus|hil(um|us|ar)|ureter\w*|collecting|caly[xc]\w*"
    r"|cali[xc]\w*|urine|fat|adipose|fascia|peri(renal|nephric)?|para(renal|nephric)?|supra(renal)?|adrenal|stones?"
    r"|calcul\w*|prv|[pci]tv|opt|margin|bbox|box|liver|hepatic|spleen|splenic|pancrea\w*|ovar\w*|lung|bone|brain|aorta"
    r"|bowel|gallbladder|colon|stomach|muscle|scribbles|nebenniere|nierenbecken|surrenale|bassinet"
)
# Treatment-plan structures: the body outline, the couch, dose contours, and an organ expanded by a margin.
TREATMENT_PLAN_PATTERN = re.compile(
    r"(body|external|skin|couch\w*|(iso)?dose)\b[\W\d]*|.*[a-z][ _]?\+ ?[\d.]+ ?[mc]m", re.IGNORECASE
)


class SegmentCategory(Enum):
    KIDNEY = auto()
    CYST = auto()
    MASS = auto()
    OTHER = auto()  # Known not to be kidney.
    UNKNOWN = auto()  # The name is not recognised.
    UNNAMED = auto()


def classify_segment_name(name: str, code_meaning: str = "") -> SegmentCategory:
    """Return the category of the segment called `name`.

    `code_meaning` is the meaning of its DICOM or Slicer codes, if any. It determines the category if `name` is
    uninformative, and can override a kidney name.
    """
    words = split_words(QUALIFIER_PATTERN.sub("", name)) or split_words(name)
    all_words = words | split_words(code_meaning)
    if TREATMENT_PLAN_PATTERN.fullmatch(name) or any(map(NON_KIDNEY_PATTERN.fullmatch, all_words)):
        return SegmentCategory.OTHER
    for category, category_words in ((SegmentCategory.CYST, CYST_WORDS), (SegmentCategory.MASS, MASS_WORDS)):
        if words & category_words:
            return category
    code_category = classify_segment_name(code_meaning) if code_meaning else SegmentCategory.UNNAMED
    english_words = {word for word in words if word in TISSUE_WORDS or KIDNEY_PATTERN.fullmatch(word)}
    translated_words = set(filter(TRANSLATED_KIDNEY_PATTERN.fullmatch, words))
    unknown_words = words - english_words - translated_words - GENERIC_WORDS.union(*SIDE_WORDS.values())
    # Words that exclude a kidney are listed only in English, so an unknown word in another language may be one.
    unknown_words -= TRANSLATED_MODIFIERS if translated_words else set()
    if unknown_words and not (english_words and all(map(LATIN_WORD_PATTERN.fullmatch, unknown_words))):
        return SegmentCategory.UNKNOWN
    is_coded_lesion = code_category in (SegmentCategory.CYST, SegmentCategory.MASS)
    return SegmentCategory.KIDNEY if (english_words or translated_words) and not is_coded_lesion else code_category


def parse_side(name: str) -> int | None:
    """Return the side that `name` specifies, or None if it specifies neither or both."""
    sides = [side for side, words in SIDE_WORDS.items() if words & split_words(name)]
    return sides[0] if len(sides) == 1 else None


def select_kidney_values(values_by_name: dict[str, int]) -> tuple[int, ...] | None:
    """Return the kidney and cyst label values, or None if no name denotes a kidney.

    The right kidney's value, if any, is first, followed by the left kidney's.
    """
    kidney_names = [name for name in values_by_name if classify_segment_name(name) == SegmentCategory.KIDNEY]
    cyst_names = [name for name in values_by_name if classify_segment_name(name) == SegmentCategory.CYST]
    first_names = [next((name for name in kidney_names if parse_side(name) == side), None) for side in SIDE_WORDS]
    values = [values_by_name[name] for name in (*first_names, *kidney_names, *cyst_names) if name]
    return tuple(dict.fromkeys(values)) if kidney_names else None
