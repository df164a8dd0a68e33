"""A surface is a set of facts, each a place and one line about it. A file lists each line once, under its places."""

import collections


def write_facts(path, facts):
    places, sections = collections.defaultdict(set), collections.defaultdict(list)
    for place, line in facts:
        places[line].add(place)
    for line in sorted(places):
        sections[" | ".join(sorted(places[line]))].append(line)
    path.write_text("\n".join("\n".join([f"# {heading}", *lines, ""]) for heading, lines in sorted(sections.items())))


def read_facts(path):
    facts = set()
    for section in path.read_text().split("\n\n"):
        heading, *lines = section.splitlines()
        facts |= {(place, line) for place in heading.removeprefix("# ").split(" | ") for line in lines}
    return facts
