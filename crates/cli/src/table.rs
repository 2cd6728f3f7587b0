//! Columns of text for a terminal.

use std::io::{self, Write};

/// The width of each column of `lines`.
pub fn widths<const N: usize>(lines: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|column| lines.iter().map(|line| line[column].chars().count()).fold(0, usize::max))
}

/// Prints `rows` under `headings`, in aligned columns.
pub fn print<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> io::Result<()> {
    let lines = Vec::from_iter([headings.map(str::to_owned)].into_iter().chain(rows));
    let widths = widths(&lines);
    for line in lines {
        let cells = Vec::from_iter(line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        writeln!(io::stdout(), "{}", cells.join("   ").trim_end())?;
    }
    Ok(())
}
