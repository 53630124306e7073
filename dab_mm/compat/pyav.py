"""What differs between PyAV's releases."""

import av

# Older releases refuse a file whose tags are not UTF-8, unless they get this argument. Newer ones
# have dropped it.
LENIENT_METADATA: dict = (
    {"metadata_errors": "replace"} if "metadata_errors" in (av.open.__doc__ or "") else {}
)
