"""Find a layer by a part of its name."""

from collections.abc import Collection


def match_name(query: str, names: Collection[str]) -> str:
    """The one layer name that is `query` or has it as a dotted part, so that "fc" finds "net.fc.bottleneck"."""
    matches = [query] if query in names else [name for name in names if f".{query}." in f".{name}."]
    if len(matches) != 1:
        problem = "Several bottlenecks match" if matches else "No bottleneck matches"
        raise ValueError(f"{problem} {query!r}. Use one of: {', '.join(map(repr, matches or names))}.")
    return matches[0]
