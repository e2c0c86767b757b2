"""The still picture and the animation, drawn with matplotlib."""

import io
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from PIL import Image

from unifiedopt.adapters.base import Array
from unifiedopt.teaching.drawing.scene import PEAK, SHAPES, VALLEY, Contours, Range, Scene, Style, visible_path
from unifiedopt.teaching.problems.base import Surface

MARKERS = dict(zip(SHAPES, "os^Dvp*h", strict=True))  # matplotlib's letter for each shape
DASHES = {"solid": "-", "dash": "--", "dot": ":"}
WIDTH, HEIGHT = 12.0, 6.75  # inches, the shape of a slide
DPI, GIF_DPI = 120, 80
GIF_FRAMES, GIF_MILLISECONDS, GIF_REST = 60, 90, 2000
INK, MUTED = "#1c1f24", "#555b66"


class Picture:
    """Paths or the tracked quantity on the left; loss by step and loss by rate on the right."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.steps = scene.results[0].chosen.steps
        self.figure: Any = Figure(figsize=(WIDTH, HEIGHT), dpi=DPI, layout="constrained", facecolor="white")
        self.canvas: Any = FigureCanvasAgg(self.figure)
        self.moving: list[tuple[Any, Callable[[int], None]]] = []  # an artist, and what sets it to a frame
        names = ["left"] * bool(scene.problem.tracked) + ["curves"]
        names += ["sweep"] * any(len(result.sweep) > 1 for result in scene.results)
        panels = self._lay_out(names)
        if scene.contours is not None:
            self._draw_paths(panels["left"], scene.contours)
        elif scene.problem.tracked:
            self._draw_series(panels["left"], scene.problem.tracked[0], lambda run: run.tracked[..., 0])
        self._scale_loss(panels["curves"], scene.curve_range)
        self._draw_series(panels["curves"], scene.problem.loss_label, lambda run: run.losses.clip(scene.curve_range[0]))
        if "sweep" in panels:
            self._draw_sweep(panels["sweep"])
        self._show(len(self.steps) - 1)

    def encode(self, kind: str) -> bytes:
        file = io.BytesIO()
        if kind == "gif":
            first, *rest = self._film()
            durations = [GIF_MILLISECONDS] * len(rest) + [GIF_REST]
            first.save(file, "gif", save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            self.figure.savefig(file, format=kind)
        return file.getvalue()

    def _lay_out(self, names: list[str]) -> dict[str, Any]:
        """Write the title, the legend and the method around the panels, and give the panels by name."""
        scene, figure = self.scene, self.figure
        title = textwrap.shorten(scene.problem.title, 85, placeholder="…")
        figure.text(0.012, 0.98, title, size=17, weight="bold", color=INK, va="top", parse_math=False)
        figure.text(0.012, 0.928, scene.problem.lesson, size=12.5, color=MUTED, va="top")
        method = textwrap.wrap(scene.method, 175)
        figure.text(0.012, 0.012, "\n".join(method), size=9, color=MUTED, va="bottom")
        captions = [textwrap.fill(scene.caption(result), 110) for result in scene.results]
        handles = [Line2D([], [], **_line(style, 1), **_marker(style, 1)) for style in scene.styles]
        foot = 0.02 + 0.023 * len(method)
        rows = math.ceil(len(handles) / np.clip(130 // (max(map(len, captions)) + 7), 1, 5))
        legend = figure.legend(
            handles,
            [""] * len(handles),  # set below, since matplotlib would read $ and a leading _ as markup
            loc="lower center",
            bbox_to_anchor=(0.5, foot),
            ncols=math.ceil(len(handles) / rows),
            frameon=False,
            fontsize=12 if len(handles) <= 8 else 9,
            borderaxespad=0,
        )
        for text, words in zip(legend.get_texts(), captions):
            text.set(text=words, parse_math=False)
        legend.set_in_layout(False)
        bottom = foot + legend.get_window_extent().height / figure.bbox.height
        top = 0.885 if scene.problem.lesson else 0.925
        figure.get_layout_engine().set(rect=(0.005, bottom, 0.99, top - bottom))
        mosaic = [["left", "curves"], ["left", "sweep"]] if len(names) == 3 else [names]
        panels: dict[str, Any] = figure.subplot_mosaic(mosaic, width_ratios=[1.3, 1][: len(mosaic[0])])
        for axes in panels.values():
            axes.tick_params(labelsize=11)
            axes.spines[["top", "right"]].set_visible(False)
        return panels

    def _draw_paths(self, axes: Any, contours: Contours) -> None:
        problem = self.scene.problem
        assert isinstance(problem, Surface)
        grid, levels = (contours.x, contours.y, contours.bands), np.arange(len(contours.levels))
        filled = axes.contourf(*grid, levels, cmap=LinearSegmentedColormap.from_list("loss", [VALLEY, PEAK]))
        axes.contour(*grid, levels[1:-1], colors="#9aa1ad", linewidths=0.5)
        bar = self.figure.colorbar(filled, ax=axes, pad=0.015, aspect=35)
        bar.set_ticks(levels[1::2], labels=[f"{level:.3g}" for level in contours.levels[1::2]])
        bar.ax.set_title(problem.loss_label, size=11, loc="left")
        for result, style in zip(self.scene.results, self.scene.styles):
            paths = result.chosen.tracked
            x, y = visible_path(paths[0], contours.window).T
            self._draw_line(axes, x, y, style, dotted=len(self.steps) <= 101)
            x, y = np.where(np.isfinite(result.chosen.curve), paths[0].T, np.nan)  # it ends when any seed diverges
            self._draw_head(axes, x, y, style)
            if len(paths) > 1:
                (others,) = axes.plot([], [], ls="", **_marker(style, 0.3), alpha=0.7, zorder=4)
                self.moving.append((others, _setter(others, lambda frame, paths=paths: paths[1:, frame].T)))
        marks = [("start", problem.start, "o", 7)] + [("minimum", point, "*", 19) for point in problem.minima]
        handles = {
            name: axes.plot(*point, marker, ms=size, mfc="none", mec=INK, mew=1.1, zorder=6)[0]
            for name, point, marker, size in marks
        }
        axes.legend(handles.values(), handles, loc="lower right", ncols=2, handletextpad=0.1, framealpha=0.7)
        axes.set(xlim=contours.window[:2], ylim=contours.window[2:])
        _name_axes(axes, "x", "y")
        label = axes.text(0.015, 0.015, "", transform=axes.transAxes, size=12, color=INK, va="bottom")
        self.moving.append((label, lambda frame: label.set_text(f"step {self.steps[frame]}")))

    def _draw_series(self, axes: Any, name: str, pick: Callable[[Any], Array]) -> None:
        for result, style in zip(self.scene.results, self.scene.styles):
            values = pick(result.chosen)
            if len(values) > 1:
                low, high = values.min(axis=0), values.max(axis=0)
                axes.fill_between(self.steps, low, high, color=style.colour, alpha=0.18, lw=0)
            self._draw_line(axes, self.steps, values.mean(axis=0), style)
            self._draw_head(axes, self.steps, values.mean(axis=0), style)
        axes.set_xlim(0, self.steps[-1] * 1.02)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(color="#e6e8ec")
        _name_axes(axes, "step", name)

    def _draw_line(self, axes: Any, x: Array, y: Array, style: Style, dotted: bool = False) -> None:
        (line,) = axes.plot(x, y, **_line(style), marker="o" if dotted else "", ms=3, zorder=2 + style.layer / 100)
        self.moving.append((line, _setter(line, lambda frame: (x[: frame + 1], y[: frame + 1]))))

    def _draw_head(self, axes: Any, x: Array, y: Array, style: Style) -> None:
        """The entry's marker: hollow and at the edge while the run is beyond it, and a cross once it has diverged."""
        last = int(np.isfinite(y).sum()) - 1
        (head,) = axes.plot([], [], **_marker(style), zorder=5, clip_on=False)
        head.set_in_layout(False)

        def place(frame: int) -> None:
            point = x[min(frame, last)], y[min(frame, last)]
            shown = np.clip(point[0], *axes.get_xlim()), np.clip(point[1], *axes.get_ylim())
            hollow = frame <= last and not np.allclose(shown, point, rtol=1e-9, atol=0)
            head.set(data=np.c_[shown].T, marker="X" if frame > last else MARKERS[style.marker])
            head.set(mfc="white" if hollow else style.colour, mec=style.colour if hollow else "white")

        self.moving.append((head, place))

    def _draw_sweep(self, axes: Any) -> None:
        scene = self.scene
        self._scale_loss(axes, scene.sweep_range)
        axes.set_xscale("log")
        for index, (result, style) in enumerate(zip(scene.results, scene.styles)):
            if not result.competitor.shares_rates:  # a level for the others to reach
                axes.axhline(np.clip(result.chosen.final_loss, *scene.sweep_range), **_line(style) | {"ls": "-."})
            if not result.sweep:
                continue
            rates = np.array([run.rate for run in result.sweep])
            finals = np.array([run.final_losses for run in result.sweep]).clip(scene.sweep_range[0])
            axes.fill_between(rates, finals.min(axis=1), finals.max(axis=1), color=style.colour, alpha=0.18, lw=0)
            axes.plot(rates, finals.mean(axis=1), **_line(style), marker="o", ms=3)
            chosen = rates == result.chosen.rate
            height = finals.mean(axis=1)[chosen].clip(*scene.sweep_range)
            axes.plot(rates[chosen], height, **_marker(style), zorder=5, clip_on=False)
            best = scene.standing(result)
            if best.learning_rate != result.chosen.rate:
                ring = {"marker": "o", "ms": 11, "mfc": "none", "mec": style.colour, "mew": 1.6}
                axes.plot(best.learning_rate, np.clip(best.final_loss, *scene.sweep_range), **ring, clip_on=False)
            lost = rates[np.isnan(finals).any(axis=1)]
            heights = np.full(len(lost), 0.97 - 0.05 * (index % 8))
            axes.plot(lost, heights, "x", color=style.colour, mew=1.6, transform=axes.get_xaxis_transform())
        _label_short_log_axis(axes.xaxis)
        axes.grid(color="#e6e8ec")
        lost_any = any(run.diverged_at is not None for result in scene.results for run in result.sweep)
        keys = ["○ best"] * scene.is_calmed + ["× diverged"] * lost_any
        _name_axes(axes, "learning rate" + f"   ({', '.join(keys)})" * bool(keys), "final loss")

    def _scale_loss(self, axes: Any, limits: Range) -> None:
        axes.set(yscale="log" if self.scene.log_loss else "linear", ylim=limits)
        if self.scene.log_loss:
            _label_short_log_axis(axes.yaxis)

    def _show(self, frame: int) -> None:
        for _, place in self.moving:
            place(frame)

    def _film(self) -> list[Any]:
        """The frames of the animation. What stands still is drawn once."""
        self.figure.set_dpi(GIF_DPI)
        self.canvas.draw()
        palette = self._photograph().quantize(255)
        for artist, _ in self.moving:
            artist.set_animated(True)
        self.figure.set_layout_engine("none")
        self.canvas.draw()
        background = self.canvas.copy_from_bbox(self.figure.bbox)
        images = []
        # Most happens early, so the film starts slowly.
        for frame in np.unique((np.linspace(0, 1, GIF_FRAMES) ** 2 * (len(self.steps) - 1)).round().astype(int)):
            self.canvas.restore_region(background)
            self._show(frame)
            for artist in sorted((artist for artist, _ in self.moving), key=lambda artist: artist.zorder):
                self.figure.draw_artist(artist)
            images.append(self._photograph().quantize(palette=palette, dither=Image.Dither.NONE))
        return images

    def _photograph(self) -> Any:
        return Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")


def _label_short_log_axis(axis: Any) -> None:
    """Under two decades, powers of ten are too few, and matplotlib's labels between them run into each other."""
    low, high = axis.get_view_interval()
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 6 * low else MaxNLocator(4, steps=[1, 2, 5]))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())


def _setter(line: Any, data: Callable[..., Any]) -> Callable[[int], None]:
    return lambda frame: line.set_data(*data(frame))


def _line(style: Style, weight: float | None = None) -> dict[str, Any]:
    return {"color": style.colour, "ls": DASHES[style.dash], "lw": 1.7 * (weight or style.weight)}


def _marker(style: Style, weight: float | None = None) -> dict[str, Any]:
    size = 9 * (weight or style.weight) ** 0.5
    return {"marker": MARKERS[style.marker], "ms": size, "mfc": style.colour, "mec": "white", "mew": 0.8}


def _name_axes(axes: Any, x: str, y: str) -> None:
    axes.set_xlabel(x, size=12)
    axes.set_ylabel(y, size=12)
