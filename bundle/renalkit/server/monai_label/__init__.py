"""The MONAI Label app. `launch` must run before any other module here is imported."""
