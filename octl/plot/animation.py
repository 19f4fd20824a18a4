"""Frames of a moving picture, and the GIF that holds them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from PIL.Image import Image

Scene = Callable[["Axes", int], Any]


def extent(scene: Scene, indices: Iterable[int]) -> np.ndarray | None:
    """[[left, bottom], [right, top]] round all that `scene` draws, or None if it draws nothing."""
    ax, corners, drawn = _blank((1, 1)), [], False
    for k in indices:
        scene(ax, k)
        corners.append(ax.dataLim.get_points().copy())
        for artist in _artists(ax):
            artist.remove()
            drawn = True
    finite = [pair for pair in corners if np.isfinite(pair).all()] or [np.eye(2)]
    return np.array([np.min(finite, axis=(0, 1)), np.max(finite, axis=(0, 1))]) if drawn else None


def frames(
    scene: Scene, captions: Sequence[str], box: np.ndarray, size: tuple[int, int]
) -> Iterator["Image"]:
    """A picture of `size` pixels for each caption, of what `scene(ax, k)` draws in frame k.

    The view holds `box`, unless the scene sets limits. Axes are redrawn only when they change.
    """
    from PIL import Image

    ax, shown, background = _blank(size), None, None
    canvas: Any = ax.figure.canvas
    for k, caption in enumerate(captions):
        ax.set_prop_cycle(None)
        scene(ax, k)
        _aim(ax, box)
        ax.text(1, 1.02, caption, transform=ax.transAxes, ha="right", family="monospace")
        artists = sorted(_artists(ax), key=lambda artist: artist.get_zorder())
        if (view := (ax.get_xlim(), ax.get_ylim(), ax.get_title(), ax.get_xlabel())) != shown:
            for artist in artists:
                artist.set_animated(True)
            canvas.draw()
            shown, background = view, canvas.copy_from_bbox(ax.figure.bbox)
        canvas.restore_region(background)
        for artist in artists:
            ax.draw_artist(artist)
            artist.remove()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        yield picture.quantize(method=Image.Quantize.FASTOCTREE)


def gif(pictures: Iterable["Image"], milliseconds: int) -> bytes:
    """A GIF that shows each picture for so long, over and over."""
    rest, file = iter(pictures), io.BytesIO()
    options = {"save_all": True, "duration": milliseconds, "loop": 0, "optimize": False}
    next(rest).save(file, "GIF", append_images=rest, **options)
    return file.getvalue()


def _blank(size: tuple[int, int]) -> "Axes":
    # Not through pyplot, or a notebook would show an empty figure too.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure((size[0] / 100, size[1] / 100), dpi=100)
    FigureCanvasAgg(figure)
    return figure.add_axes((0.14, 0.12, 0.82, 0.8))


def _artists(ax: "Axes") -> list[Any]:
    return [*ax.images, *ax.patches, *ax.collections, *ax.lines, *ax.texts, *ax.artists]


def _aim(ax: "Axes", box: np.ndarray) -> None:
    """Show `box` with a margin, along each axis whose limits the scene has left alone."""
    middle, half = box.mean(axis=0), 0.58 * (box[1] - box[0])
    if ax.get_aspect() == 1:
        shape = np.multiply(ax.get_position(original=True).size, ax.figure.bbox.size)
        half = shape * (half / shape).max()
    half = np.where(half > 1e-9 * np.abs(middle), half, 1 + 0.1 * np.abs(middle))
    if ax.get_autoscalex_on():
        ax.set_xlim(middle[0] - half[0], middle[0] + half[0], auto=None)
    if ax.get_autoscaley_on():
        ax.set_ylim(middle[1] - half[1], middle[1] + half[1], auto=None)
