//! Progress bars. They are drawn only on a terminal.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// Keeps bars that run at once from drawing over each other.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// One that goes away when it is dropped.
pub fn of_bytes(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Runs something that prints.
pub fn paused(print: impl FnOnce()) {
    BARS.suspend(print);
}
