"""Plain-text tables and figures."""

from collections.abc import Sequence

from torch import Tensor


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns of figures align to the right. A cell beyond the header is a remark, on a line of its own."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells, strict=False))
    formats = [
        f"{'>' if all(cell[:1] in '0123456789-' for cell in column[1:]) else '<'}{max(map(len, column))}"
        for column in columns
    ]
    lines = []
    for row in cells if rows else ():
        lines.append("  ".join(map(format, row, formats)).rstrip())
        lines += [f"    {remark}" for remark in row[len(header) :] if remark]
    return "\n".join(lines)


def size(count: float) -> str:
    """Return a number of bytes as text."""
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if abs(count) >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}" if count else "-"


def tensor_type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
