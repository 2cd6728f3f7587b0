//! Turning tokens' bytes into text that can be shown at once.

/// Holds back half a character, and whatever may turn out to begin a stop string.
#[derive(Clone, Debug)]
pub struct TextStream {
    stops: Vec<String>,
    partial_character: Vec<u8>,
    pending: String,
    stopped_at: Option<usize>,
}

impl TextStream {
    /// A stream that ends at the first of `stops`. Empty ones are ignored.
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, partial_character: Vec::new(), pending: String::new(), stopped_at: None }
    }

    /// Takes a token's bytes, and returns the text that can be shown now. Invalid UTF-8 becomes U+FFFD. If `may_stop`
    /// is false, no stop string can end in these bytes or span them.
    pub fn push(&mut self, bytes: &[u8], may_stop: bool) -> String {
        self.partial_character.extend(bytes);
        let unfinished = self.partial_character.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let could_finish = std::str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
        let complete = self.partial_character.len() - if could_finish { unfinished.len() } else { 0 };
        self.pending += &String::from_utf8_lossy(self.partial_character.drain(..complete).as_slice());
        if !may_stop {
            return self.flush();
        }

        let found =
            self.stops.iter().enumerate().filter_map(|(index, stop)| Some((self.pending.find(stop)?, index)));
        if let Some((start, index)) = found.min() {
            self.stopped_at = Some(index);
            self.pending.truncate(start);
            return std::mem::take(&mut self.pending);
        }
        let may_begin_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.pending[start..]));
        let certain = self
            .pending
            .char_indices()
            .map(|(start, _)| start)
            .find(may_begin_stop)
            .unwrap_or(self.pending.len());
        self.pending.drain(..certain).collect()
    }

    /// The stop string that ended the text, once one has.
    pub fn stop(&self) -> Option<&str> {
        self.stopped_at.map(|index| self.stops[index].as_str())
    }

    /// What was held back for a stop string that never came. Half a character is dropped.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(stops: &[&str]) -> TextStream {
        TextStream::new(stops.iter().map(|&stop| stop.into()).collect())
    }

    #[test]
    fn a_character_comes_out_when_its_last_byte_arrives() {
        let mut text = stream(&[]);
        let pieces: Vec<_> = "a🌳é".bytes().map(|byte| text.push(&[byte], true)).collect();
        assert_eq!(pieces, ["a", "", "", "", "🌳", "", "é"]);
        assert_eq!(text.push(b"\xf0\x9fx\xff", true), "\u{fffd}x\u{fffd}");
        assert_eq!(text.push(b"\xe2\x82", true) + &text.flush(), "");
    }

    #[test]
    fn a_stop_string_is_found_across_tokens_and_never_shown() {
        let mut text = stream(&["", "END", "ND!"]);
        assert_eq!(
            [&b"the E"[..], b"N", b"x EE", b"ND! more"].map(|bytes| text.push(bytes, true)),
            ["the ", "", "ENx E", ""]
        );
        assert_eq!(text.stop(), Some("END"));
        assert_eq!(text.flush(), "");
    }

    #[test]
    fn no_stop_string_is_found_in_or_across_exempt_text() {
        let mut text = stream(&["END"]);
        let pieces = [("E", true), ("ND E", false), ("ND", true)]
            .map(|(piece, may_stop)| text.push(piece.as_bytes(), may_stop));
        assert_eq!((pieces.concat().as_str(), text.stop()), ("END END", None));
    }

    #[test]
    fn partial_stop_string_is_released_by_flush() {
        let mut text = stream(&["élan"]);
        assert_eq!(text.push("un él".as_bytes(), true), "un ");
        assert_eq!((text.flush().as_str(), text.stop()), ("él", None));
    }
}
