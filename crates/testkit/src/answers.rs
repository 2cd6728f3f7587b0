//! Taking a whole answer apart.

use shohin_text::{AnswerParser, Part, Start, Tool};

/// The parts of a text that comes in these pieces, with neighbours of one kind joined.
pub fn parse_answer<'a>(
    start: Start,
    tools: &[Tool],
    pieces: impl IntoIterator<Item = &'a str>,
    was_cut: bool,
) -> Vec<Part> {
    let (mut parser, mut joined) = (AnswerParser::new(start, tools.into()), Vec::new());
    let parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    for part in parts.into_iter().chain(parser.finish(was_cut)) {
        match (joined.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more))
            | (Some(Part::Reasoning(text)), Part::Reasoning(more)) => *text += &more,
            (_, part) => joined.push(part),
        }
    }
    joined
}
