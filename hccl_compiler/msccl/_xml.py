"""Parses the XML into elements that know their lines. Entities are never expanded."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from xml.sax import ContentHandler, SAXParseException
from xml.sax.xmlreader import AttributesImpl

from defusedxml import DefusedXmlException
from defusedxml.expatreader import DefusedExpatParser

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS

_NESTING = ("algo", "gpu", "tb", "step")
_MAX_BLOCKS = 1024
_MAX_STEPS = 4096
_MAX_CHILDREN = {"algo": MAX_RANKS, "gpu": _MAX_BLOCKS, "tb": _MAX_STEPS}
_MAX_ELEMENTS = 1 << 19  # more than the largest file can hold of steps as the tools write them
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_DECLARATION = re.compile(r"\A(\s*)<\?xml[^>\n]*>")
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


@dataclass(frozen=True)
class Element:
    tag: str
    line: int
    attributes: dict[str, str]
    children: list["Element"] = field(default_factory=list["Element"])

    def error(self, problem: str) -> HcclError:
        return HcclError(f"line {self.line}: <{self.tag}> {problem}")

    def text(self, name: str) -> str:
        if name not in self.attributes:
            raise self.error(f"has no {name}")
        return self.attributes[name].strip()

    def choice(self, name: str, choices: Collection[str]) -> str:
        text = self.text(name)
        if text not in choices:
            raise self.error(f"has {name}={text[:40]!r}; supported are {', '.join(choices)}")
        return text

    def integer(self, name: str, low: int, high: int, *, default: int | None = None) -> int:
        if default is not None and name not in self.attributes:
            return default
        text = self.text(name)
        if not _INTEGER.fullmatch(text) or not low <= int(text) <= high:
            raise self.error(f"has {name}={text[:40]!r}, which must be from {low} to {high}")
        return int(text)

    def numbered_children(self, name: str) -> list["Element"]:
        """The children in order of their attribute `name`, which must count from 0 with no gap."""
        by_number: dict[int, Element] = {}
        for child in self.children:
            number = child.integer(name, 0, len(self.children) - 1)
            if by_number.setdefault(number, child) is not child:
                raise child.error(f"repeats {name}={number} of line {by_number[number].line}")
        return [by_number[number] for number in range(len(by_number))]


class _TreeBuilder(ContentHandler):
    def __init__(self, parser: DefusedExpatParser) -> None:
        super().__init__()
        self._parser = parser
        self.open = [Element("", 0, {})]
        self._elements = 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        element = Element(name[:40], self._parser.getLineNumber() or 0, dict(attrs.items()))
        if _NESTING[len(self.open) - 1 :][:1] != (name,):
            raise element.error(f"is out of place; MSCCL files nest {' > '.join(_NESTING)}")
        parent, self._elements = self.open[-1], self._elements + 1
        if len(parent.children) == _MAX_CHILDREN.get(parent.tag):
            raise parent.error(f"has more than the limit of {len(parent.children):,} <{name}>s")
        if self._elements > _MAX_ELEMENTS:
            raise element.error(f"is past the limit of {_MAX_ELEMENTS:,} elements in a file")
        parent.children.append(element)
        self.open.append(element)

    def endElement(self, name: str) -> None:
        self.open.pop()


def parse_xml(text: str) -> Element:
    parser = DefusedExpatParser(forbid_dtd=True)
    builder = _TreeBuilder(parser)
    parser.setContentHandler(builder)
    # RCCL's own parser allows anything in a comment, such as a rule of hyphens. XML does not.
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    # The text is already decoded, so what its declaration says of the encoding no longer holds.
    text = _DECLARATION.sub(r"\1", text)
    try:
        parser.feed(text)
        parser.close()
    except SAXParseException as error:
        raise HcclError(f"line {error.getLineNumber()}: bad XML: {error.getMessage()}") from None
    except DefusedXmlException:
        raise HcclError("a DOCTYPE is not allowed, as entities are not expanded") from None
    return builder.open[0].children[0]
