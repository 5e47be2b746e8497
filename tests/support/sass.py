"""Reads the loops of a cubin's machine code, which needs no GPU."""

import os
import re
import subprocess
from collections import Counter, deque
from dataclasses import dataclass

from support.harness import require

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\d+\s+)?([A-Z0-9]+)(.*);")


@dataclass
class Instruction:
    opcode: str
    label: str | None
    may_go_on: bool


class Function:
    """One kernel of a cubin."""

    def __init__(self, cubin, name):
        nvdisasm = os.environ.get("HETRUN_TEST_NVDISASM")
        require(nvdisasm, "nvdisasm")
        text = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
        self.code, self.labels = [], {}
        for line in text.split(f"\n.text.{name}:\n")[1].split("\n.text.")[0].splitlines():
            if label := re.match(r"(\.L_x_\d+):", line):
                self.labels[label[1]] = len(self.code)
            elif found := INSTRUCTION.match(line):
                guard, opcode, rest = found.groups()
                label = re.search(r"\.L_x_\d+", rest) if opcode == "BRA" else None
                is_conditional = bool(guard or re.search(r"\bU?P\d|\.DIV", rest))
                may_go_on = is_conditional or opcode not in ["BRA", "EXIT", "RET"]
                self.code.append(Instruction(opcode, label and label[0], may_go_on))

    def loops(self):
        """The places of each loop's first and last instruction."""
        ends = [(self.labels[it.label], at) for at, it in enumerate(self.code) if it.label]
        return [(first, last) for first, last in ends if first <= last]

    def whole(self, first, last):
        """The opcodes of a loop, with those of its rare branches."""
        return Counter(it.opcode for it in self.code[first : last + 1])

    def shortest_trip(self, first, last):
        """The opcodes on the shortest way through a loop."""
        ways, queue = {first: [first]}, deque([first])
        while last not in ways:
            at = queue.popleft()
            here = self.code[at]
            for following in [here.may_go_on and at + 1, self.labels.get(here.label)]:
                if following and following not in ways:
                    ways[following] = [*ways[at], following]
                    queue.append(following)
        return Counter(self.code[at].opcode for at in ways[last])
