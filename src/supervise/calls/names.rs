//! Gives a file whose name differs from run to run one that does not, with a `*` for each word that varies.

use fnv::FnvHashSet;

const ANY_WORD: &str = "*";

/// The words in the paths of an earlier run. One that a later run has not in common with it is a
/// process id, a time or a random name.
#[derive(Default)]
pub struct KnownWords(FnvHashSet<String>);

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// Its words, and each of the characters between them.
fn parts(name: &str) -> impl Iterator<Item = &str> {
    let parts = name
        .as_bytes()
        .chunk_by(|&one, &next| is_in_word(one) && is_in_word(next));
    parts.filter_map(|part| str::from_utf8(part).ok())
}

fn is_word(part: &str) -> bool {
    part.bytes().all(is_in_word)
}

/// Whether the name fits the pattern.
pub fn is_name_of(pattern: &str, name: &str) -> bool {
    let mut own = parts(name);
    let fits = |wanted: &str| {
        own.next()
            .is_some_and(|part| part == wanted || wanted == ANY_WORD && is_word(part))
    };
    parts(pattern).all(fits) && own.next().is_none()
}

impl KnownWords {
    pub fn learn(&mut self, name: &str) {
        self.0.extend(parts(name).map(String::from));
    }

    pub fn pattern_of(&self, name: &str) -> String {
        let lasting = |part| match is_word(part) && !self.0.contains(part) {
            true => ANY_WORD,
            false => part,
        };
        parts(name).map(lasting).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_words_that_vary_are_left_open() {
        let mut known = KnownWords::default();
        known.learn("/tmp/tmpx_1/größe.17.so");
        let pattern = known.pattern_of("/tmp/tmpab3/größe.23.so");
        assert_eq!(pattern, "/tmp/*/größe.*.so");
        assert!(is_name_of(&pattern, "/tmp/other/größe.5.so"));
        for other in [
            "/tmp/a/b/größe.5.so",
            "/tmp/a/größe.5.so.1",
            "/tmp/a/größe.5",
        ] {
            assert!(!is_name_of(&pattern, other), "{other}");
        }
    }
}
