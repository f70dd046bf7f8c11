"""Medians, spreads and the chart."""

import statistics


def summary(values, digits=3):
    return {
        name: round(pick(values), digits) for name, pick in (("median", statistics.median), ("min", min), ("max", max))
    }


def chart(pauses, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    labels = {
        "floor": "No callback",
        "ours": "ray-ckpt-bridge",
        "ray-async": "Ray, ASYNC mode",
        "ray": "Ray's callback",
    }
    rows = [pauses[mode]["pause"] for mode in labels]
    medians = [row["median"] for row in rows]
    spread = [[row["median"] - row["min"] for row in rows], [row["max"] - row["median"] for row in rows]]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 2.4), layout="constrained")
    bars = axes.barh(list(labels.values()), medians, xerr=spread, color=["#999", "#1769aa", "#999", "#999"])
    axes.bar_label(bars, [f"{median:.2f} s" for median in medians], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Seconds of pause for a save of 600 MB (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
