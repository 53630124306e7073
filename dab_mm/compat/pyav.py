"""What differs between PyAV's releases."""

import warnings

import av

# Older releases refuse a file whose tags are not UTF-8, unless they get this argument. Newer ones
# have dropped it.
LENIENT_METADATA: dict = (
    {"metadata_errors": "replace"} if "metadata_errors" in (av.open.__doc__ or "") else {}
)

# Newer releases warn of options that a URL had no use for, such as those for a redirect to HTTPS.
warnings.filterwarnings("ignore", "The demuxer did not use", module="dab_mm.data.stream")
