//! Parses a whole answer into reasoning, content and tool calls.

use shohin_text::{AnswerParser, Part, Section, Tool};

/// The text and the whole calls in `pieces`, for an answer that no grammar held.
pub fn parse_answer<'a>(
    start: Section,
    tools: &[Tool],
    pieces: impl IntoIterator<Item = &'a str>,
    was_cut: bool,
) -> Vec<Part> {
    let mut parts = feed_parser(AnswerParser::new(start, tools.into()), pieces, was_cut);
    parts.retain(|part| !matches!(part, Part::CallStart(_) | Part::Arguments(_)));
    parts
}

/// Feeds `pieces` to the parser, and returns the parts, with adjacent text of the same kind joined.
pub fn feed_parser<'a>(
    mut parser: AnswerParser,
    pieces: impl IntoIterator<Item = &'a str>,
    was_cut: bool,
) -> Vec<Part> {
    let mut joined = Vec::new();
    let parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    for part in parts.into_iter().chain(parser.finish(was_cut)) {
        match (joined.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more))
            | (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => joined.push(part),
        }
    }
    joined
}
