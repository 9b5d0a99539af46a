"""A settings file as text, whatever saved it."""

from __future__ import annotations

import codecs
import re

from leakguard.errors import ConfigError
from leakguard.model.sample import MIB
from leakguard.wording import plain

_MARKS = (  # UTF-32 first: its little-endian mark begins with that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str) -> str:
    def refused(reason: str) -> ConfigError:
        return ConfigError(plain(f"{path}: {reason}"))

    try:
        with open(path, "rb") as file:
            data = file.read(MIB + 1)
    except FileNotFoundError:
        raise refused("the settings file does not exist") from None
    except IsADirectoryError:
        raise refused("this is a folder, not a settings file") from None
    except (OSError, ValueError) as error:
        raise refused(f"cannot read the settings file: {getattr(error, 'strerror', error)}") from None
    text = _decode(data)
    if len(data) > MIB:
        raise refused("the file is over 1 MiB, too large for a settings file")
    if "\0" in text:
        raise refused("this is a binary file, not YAML text")
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")  # joined files have marks in the middle
    # Text copied from a web page or chat brings its code fence along, and no-break spaces where YAML needs real ones.
    text = re.sub(r"(?m)^```\w* *$", "", text)
    return re.sub(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+|\xa0(?=#)", lambda gap: " " * len(gap[0]), text)


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    if re.match(rb"(?:[\t-~]\0){2}", data):
        return data.decode("utf-16-le", "replace")
    if re.match(rb"(?:\0[\t-~]){2}", data):
        return data.decode("utf-16-be", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
