//! Progress bars. They are drawn only on a terminal.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// Keeps bars that run at once from drawing over each other.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn of_bytes(total: u64) -> ProgressBar {
    bar(total, "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
}

pub fn of_prompts(total: usize) -> ProgressBar {
    bar(total as u64, "{wide_bar} {pos}/{len} prompts, {eta} left")
}

/// One that goes away when it is dropped.
fn bar(total: u64, template: &str) -> ProgressBar {
    let bar = ProgressBar::new(total)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"));
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Runs something that prints.
pub fn paused(print: impl FnOnce()) {
    BARS.suspend(print);
}
