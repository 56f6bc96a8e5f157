//! Bytes in, text out, holding back only what may still change.

/// Joined, the pieces equal the lossy UTF-8 decoding of all the bytes, cut at the first stop string.
#[derive(Default)]
pub(crate) struct TextStream {
    /// The start of a character.
    partial: Vec<u8>,
    /// The start of a stop string, perhaps.
    held: String,
}

impl TextStream {
    /// Returns the text that is now certain, and the stop string that ends it, if one does.
    pub fn push<'a>(&mut self, bytes: &[u8], stops: &'a [String]) -> (String, Option<&'a String>) {
        self.partial.extend_from_slice(bytes);
        let decodable = self.partial.len() - unfinished_character(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..decodable]);
        self.partial.drain(..decodable);

        // The stop that is complete first wins, however the text was cut into tokens.
        let found = stops.iter().filter_map(|stop| Some((self.held.find(stop.as_str())?, stop)));
        if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start))
        {
            let mut text = std::mem::take(self).held;
            text.truncate(start);
            return (text, Some(stop));
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let risky =
            starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&self.held[start..])));
        (self.held.drain(..risky.unwrap_or(self.held.len())).collect(), None)
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    pub fn is_inside_character(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Whatever is still held back.
    pub fn finish(&mut self) -> String {
        let Self { partial, held } = std::mem::take(self);
        held + &String::from_utf8_lossy(&partial)
    }
}

/// How many bytes at the end could still become a character.
fn unfinished_character(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let cut_short = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if cut_short { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn only_a_possible_character_or_stop_is_held() {
        let (mut stream, stops) = (TextStream::default(), ["\nQ:".to_string()]);
        assert_eq!(stream.push(b"a\xf0\x9f", &stops).0, "a");
        assert_eq!(stream.push(b"\xa6\x99\xa6", &stops).0, "🦙\u{fffd}");
        assert_eq!(stream.push(b"b\nQ", &stops).0, "b");
        assert_eq!(stream.finish(), "\nQ");
    }

    #[test]
    fn the_text_does_not_depend_on_how_the_bytes_are_cut() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let stops = ["aab", "ab\u{e9}", "\u{e9}\u{e9}a", "baaba"].map(String::from);
        for _ in 0..3000 {
            let alphabet = b"aab\xc3\xa9\xf0\x9f";
            let bytes: Vec<u8> = (0..14).map(|_| *alphabet.choose(&mut rng).unwrap()).collect();
            let mut expected = String::new();
            for character in String::from_utf8_lossy(&bytes).chars() {
                expected.push(character);
                if let Some(rest) = stops.iter().find_map(|stop| expected.strip_suffix(stop)) {
                    expected = rest.to_string();
                    break;
                }
            }
            let (mut stream, mut text) = (TextStream::default(), String::new());
            for piece in bytes.chunks(rng.random_range(1..8)) {
                let (more, stop) = stream.push(piece, &stops);
                text += &more;
                if stop.is_some() {
                    break;
                }
            }
            assert_eq!(text + &stream.finish(), expected);
        }
    }
}
