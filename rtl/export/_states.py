"""Writes the values of FSM states and other enumerations by name, where Yosys gives numbers."""

import re
from dataclasses import dataclass

from rtl.export._modules import MODULE

_ENUMERATED = re.compile(
    r'^  \(\* enum_base_type = "(?P<type>.*)" \*\)\n(?P<attributes>(?:  \(\* .*\n)*)'
    r"  (?P<kind>input|output|wire|reg) (?:\[\d+:0\] )?(?P<signal>\w+|\\\S+ ).*\n",
    re.MULTILINE,
)
_MEMBER = re.compile(r'enum_value_([01]+) = "(.*)"')
_NUMBER = re.compile(r"\d+'([hd])([0-9a-f]+)\b")
_STATE_SUFFIX = "_state"


@dataclass(frozen=True)
class _Enumeration:
    width: int
    prefix: str
    members: dict[int, str]


def name_constants(verilog: str) -> str:
    return MODULE.sub(lambda module: _Namer(module[0]).named(), verilog)


class _Namer:
    def __init__(self, module: str) -> None:
        self._text = module
        self._taken = set(re.findall(r"\b[A-Z]\w*", re.sub(r'".*"', "", module)))
        self._constants: dict[str, str] = {}

    def named(self) -> str:
        declared = {found["signal"]: found for found in _ENUMERATED.finditer(self._text)}
        for signal, declaration in declared.items():
            if members := _MEMBER.findall(declaration["attributes"]):
                values = {int(bits, 2): _identifier(name) for bits, name in members}
                kind = _Enumeration(len(members[0][0]), _identifier(declaration["type"]), values)
                self._name_uses(signal, kind)
                if signal == declaration["type"] + _STATE_SUFFIX and declaration["kind"] == "reg":
                    self._spell_out(signal, kind)
        header, _, body = self._text.partition(";\n")
        constants = (f"  localparam {name} = {value};\n" for name, value in self._constants.items())
        return "".join([header, ";\n", *constants, body])

    def _name_uses(self, signal: str, kind: _Enumeration) -> None:
        def name(text: re.Match[str]) -> str:
            return _NUMBER.sub(lambda number: self._constant(number, kind), text[0])

        def name_labels(case: re.Match[str]) -> str:
            return re.sub(rf"^{case[1]}  \d.*?:", name, case[0], flags=re.MULTILINE)

        self._text = re.sub(rf" {re.escape(signal)} (?:<=|=|==|!=) \d+'\w+;", name, self._text)
        if (opening := f"casez ({signal})") in self._text:  # far quicker than the pattern
            cases = rf"^( +){re.escape(opening)}\n.*?^\1endcase"
            self._text = re.sub(cases, name_labels, self._text, flags=re.MULTILINE | re.DOTALL)

    def _constant(self, number: re.Match[str], kind: _Enumeration) -> str:
        """The number stays if its name would clash, as a user's names may."""
        value = int(number[2], 16 if number[1] == "h" else 10)
        name, literal = f"{kind.prefix}_{kind.members.get(value)}", f"{kind.width}'d{value}"
        if value not in kind.members or name in self._taken:
            return number[0]
        return name if self._constants.setdefault(name, literal) == literal else number[0]

    def _spell_out(self, signal: str, kind: _Enumeration) -> None:
        """Adds a wire that a wave viewer can show as text."""
        bits = 8 * max(map(len, kind.members.values()))
        arms = "".join(f'{signal} == {n} ? "{name}" : ' for n, name in kind.members.items())
        wire = f'  wire [{bits - 1}:0] {_identifier(signal).lower()}__name = {arms}"?";\n'
        simulated = f"`ifndef SYNTHESIS\n{wire}`endif\nendmodule\n"
        self._text = self._text.removesuffix("endmodule\n") + simulated


def _identifier(text: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", text, flags=re.ASCII)
    return re.sub(r"^(?=\d|$)", "_", words).upper()
