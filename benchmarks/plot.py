"""Draw the README's figure from the tables of the manual.

python benchmarks/plot.py
"""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
# page, heading, column, title
PANELS = [
    ("architectures.md", "# Architectures", 1, "Causal LMs trained right at tp=2"),
    ("benchmarks.md", "## Tensor parallelism", 1, "Forward and backward at tp=2, ms"),
    ("benchmarks.md", "## Optimizers", 3, "bfloat16 AdamW step with clipping, ms"),
]


def column(page, heading, index):
    """One column of the first table under a heading, by row name."""
    blocks = (DOCS / page).read_text().split(f"{heading}\n")[1].split("\n\n")
    table = next(block for block in blocks if block.startswith("|"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return {row[0]: float(row[index].split()[0]) for row in rows if row[index]}


def main():
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    panels = {title: column(*source) for *source, title in PANELS}
    heights = [len(values) for values in panels.values()]
    _, axes = pyplot.subplots(len(panels), figsize=(6.4, 3.8), layout="constrained", height_ratios=heights)
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        colors = ["tab:blue" if name.startswith("autotp") else "silver" for name in values]
        axis.bar_label(axis.barh(list(values), list(values.values()), color=colors), padding=3)
        axis.set(xticks=[], frame_on=False)
        axis.set_title(title, loc="left", fontweight="bold", fontsize=9)
        axis.tick_params(length=0)
        axis.invert_yaxis()
    pyplot.savefig(DOCS / "headline.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
