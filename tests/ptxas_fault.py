"""Finding a fault of Triton 3.6's ptxas (CUDA 12.8) in a kernel, without running it.

The high half of a wgmma descriptor is a constant that names the tile's swizzle. Where one shared
address is read in two swizzles, ptxas may build the second one's descriptors from an unwritten
register. Such a kernel crashes, or silently multiplies the wrong memory.
"""

import math
import re
from collections import defaultdict

SWIZZLES = {0x40000040, 0x80000020, 0xC0000010}  # 128, 64 and 32 bytes


def mixes_swizzles(ptx):
    found = re.findall(r"(?:or\.b64|add\.s64)\s+%rd\d+, (%rd\d+), (-?\d{18,});", ptx)
    formats = {(address, int(bits) >> 32) for address, bits in found}
    return "wgmma" in ptx and len(formats) > len(dict(formats))


def loses_a_swizzle(sass):
    """Follow the constants through the uniform registers, in the order of the listing.

    None is no constant. NaN came from an ordinary register, as spills do, and is trusted.
    """
    known = defaultdict(lambda: None, URZ=0)

    def after(register, count):
        return f"UR{int(register[2:]) + count}"

    def value(operand):
        return int(operand, 16) if "0x" in operand else known[operand]

    def high(operand):
        """Of a 64-bit operand. Low halves never carry, but a negated one borrows."""
        if "0x" in operand or operand == "URZ":
            return -operand.startswith("-")
        half = known[after(operand.lstrip("-"), 1)]
        return -1 - half if half is not None and operand.startswith("-") else half

    def total(terms):
        return None if None in terms else sum(terms) % 2**32

    for name, text in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ([^;]*) ;", sass):
        target, *sources = text.split(", ")
        if descriptors := re.search(r"gdesc\[(UR\d+)\]", text):
            half = known[after(descriptors[1], 3)]
            if half is None or not (math.isnan(half) or half in SWIZZLES):
                return True
        elif name == "UMOV":
            known[target] = value(sources[0])
        elif name == "UIADD3.X":
            known[target] = total([value(operand) for operand in sources[:3]])
        elif re.fullmatch(r"UR\d+", target):
            if name.endswith(".64"):
                terms = [high(operand) for operand in sources] if name == "UIADD3.64" else [None]
                known[after(target, 1)] = total(terms)
            known[target] = math.nan if name == "R2UR" else None
    return False
