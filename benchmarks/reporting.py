"""Markdown tables, and the comparison of their cells with targets."""


class TargetChecker:
    """Marks the cells that miss their target, and counts them."""

    miss_count = 0

    def check(self, text, is_met):
        self.miss_count += not is_met
        return text if is_met else f"{text} **miss**"

    def check_band(self, text, mean, error, band):
        """The target is met if `mean` is within twice the standard `error` of the interval `band`."""
        return self.check(text, band[0] - 2 * error <= mean <= band[1] + 2 * error)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def format_size(shape):
    return " x ".join(part if isinstance(part, str) else f"{part:,}" for part in shape)


def format_speedup(ratio):
    return f"{ratio:.{2 if ratio < 0.95 else 1 if ratio < 100 else 0}f}"
