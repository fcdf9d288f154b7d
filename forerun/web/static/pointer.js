// Where the pointer is and whether it is pressed, so that a refresh can stay out of its way.

const LONGEST_PRESS_MS = 2000; // A native menu swallows the release.

export const pointer = { x: -1, y: -1 };
let press = null;

/** Resolves once no click is under way. A click is lost if its target moves between press and release. */
export const released = () => press?.promise;

const track = ({ clientX, clientY }) => Object.assign(pointer, { x: clientX, y: clientY });

addEventListener("pointermove", track, true);
addEventListener(
  "pointerdown",
  (event) => {
    track(event);
    press = Promise.withResolvers();
    setTimeout(press.resolve, LONGEST_PRESS_MS);
  },
  true,
);
// The click event comes after the release, and the timer lets it go first.
for (const type of ["pointerup", "pointercancel"])
  addEventListener(type, () => press && setTimeout(press.resolve), true);
