"""Speed, memory and accuracy beside other CPU engines. Run `python -m benchmarks --help`."""

import os

# Telemetry is on by default in these libraries, and must be off before their first import.
# Child processes inherit this.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
