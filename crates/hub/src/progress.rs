//! Progress bars. They are drawn only on a terminal.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// Keeps bars that run at once from drawing over each other.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar for a download or a conversion.
pub fn bytes_bar(total: u64) -> ProgressBar {
    bar(total, "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
}

/// A bar for prompts that are being answered.
pub fn prompts_bar(total: usize) -> ProgressBar {
    bar(total as u64, "{wide_bar} {pos}/{len} prompts, {eta} left")
}

/// A bar for a prompt that is being read.
pub fn reading_bar(tokens: usize) -> ProgressBar {
    bar(tokens as u64, "reading {wide_bar} {pos}/{len} tokens, {elapsed}")
}

/// A bar that is cleared when it is dropped.
fn bar(total: u64, template: &str) -> ProgressBar {
    let bar = ProgressBar::new(total)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"));
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Hides the bars while `print` runs.
pub(crate) fn suspend(print: impl FnOnce()) {
    BARS.suspend(print);
}
