"""decoder doctor

Lists versions and devices, and says which engines are usable here, with the fix for each that is
not. It exits with 1 if TensorFlow does not work, or if Lingvo is installed and does not.
"""

from collections.abc import Sequence

from absl.flags import FlagValues

from runner.cli import console

_VERDICTS = {True: "ok", False: "no", None: ""}


def define_flags(flags: FlagValues) -> None:
    """It has none."""


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    from runner.doctor import diagnose

    diagnosis = diagnose()
    for title, findings in diagnosis.sections.items():
        console.say(title)
        for finding in findings:
            console.say(f"  {finding.subject:<12} {_VERDICTS[finding.ok]:<3} {finding.detail}")
    return 0 if diagnosis.is_sound else 1
