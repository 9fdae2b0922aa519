"""The chart in docs/performance.md."""

BARS = [
    ("datatrove", "datatrove: seconds", "#8b949e"),
    ("the rival", "rival: seconds", "#8b949e"),
    ("preshuffle", "build: seconds", "#1f6feb"),
    ("bare library calls", "floor: seconds", "#8b949e"),
]


def draw_chart(figures):
    """Returns an SVG, or None if the run lacks one of its figures."""
    if not all(name in figures for _, name, _ in BARS):
        return None
    scale = 440 / max(figures[name] for _, name, _ in BARS)
    shapes = []
    for row, (label, name, colour) in enumerate(BARS):
        top, width = 44 + 32 * row, figures[name] * scale
        shapes += [
            f'<text x="140" y="{top + 16}" text-anchor="end">{label}</text>',
            f'<rect x="150" y="{top}" width="{width:.1f}" height="22" fill="{colour}"/>',
            f'<text x="{158 + width:.1f}" y="{top + 16}">{figures[name]:.0f} s</text>',
        ]
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" width="660" height="182" '
            'font-family="sans-serif" font-size="14">',
            '<rect width="660" height="182" fill="white"/>',
            '<text x="16" y="26" font-weight="bold">Wall time for 959 MB of text</text>',
            *shapes,
            "</svg>\n",
        ]
    )
