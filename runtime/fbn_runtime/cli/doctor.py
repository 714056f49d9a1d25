"""`fbn-edge doctor`."""

import itertools

from fbn_runtime.cli.options import Device, device_command
from fbn_runtime.console import echo
from fbn_runtime.remedies import Machine


@device_command("doctor")
def doctor(device: Device) -> None:
    """Check the install, the model and the whole gallery, and give the command that mends what is missing.

    Run pip's commands in the fbn checkout. Exits 1 if this device cannot predict.
    """
    from fbn_runtime.cli.checkup import check_files, check_install

    failed = False
    for finding in itertools.chain(
        check_install(Machine.detect()), check_files(device.model, device.gallery, device.backend)
    ):
        echo("\n".join(finding.lines()))
        failed |= finding.state == "FAILED"
    if failed:
        raise SystemExit(1)
