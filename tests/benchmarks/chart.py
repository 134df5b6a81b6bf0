"""A bar chart as one SVG file. Its colours are mid-tones, so it needs no background on a light or a dark page."""

from html import escape

_WIDTH, _LABELS, _ROW, _GAP, _ROOM = 760, 270, 22, 34, 110
_INK, _OURS, _OTHERS = "#78818c", "#2f81f7", "#8b949e"


def bar_chart(title, groups):
    """`groups` maps a heading to its bars, each a label, a length and a caption. All share one scale."""
    scale = (_WIDTH - _LABELS - _ROOM) / max(length for bars in groups.values() for _, length, _ in bars)
    parts, y = [f'<text x="0" y="16" font-size="15" font-weight="600">{escape(title)}</text>'], 16
    for heading, bars in groups.items():
        y += _GAP
        parts.append(f'<text x="{_LABELS}" y="{y}" font-weight="600">{escape(heading)}</text>')
        for label, length, caption in bars:
            y += _ROW
            is_ours, width = label.startswith("policyloop"), length * scale
            style = f' fill="{_OURS}" font-weight="600"' if is_ours else ""
            parts.append(
                f'<g{style}><text x="{_LABELS - 10}" y="{y}" text-anchor="end">{escape(label)}</text>'
                f'<rect x="{_LABELS}" y="{y - 12}" width="{width:.1f}" height="15" rx="2"'
                f' fill="{_OURS if is_ours else _OTHERS}"/>'
                f'<text x="{_LABELS + width + 8:.1f}" y="{y}">{escape(caption)}</text></g>'
            )
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 12}" viewBox="0 0 {_WIDTH} {y + 12}"'
        f' role="img" font-family="system-ui, sans-serif" font-size="13" fill="{_INK}">'
    )
    return "\n".join([head, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])
