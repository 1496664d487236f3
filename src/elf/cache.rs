//! Keeps what is slow or impossible to work out again in the user's cache folder: a large library's
//! list of functions, and the shapes of a build's functions for when it has been replaced. A cache
//! that cannot be read or written only costs time.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::Module;
use super::functions::Function;
use crate::finding::stable_hash;

/// Each name changes whenever the way of finding its contents does.
const FUNCTIONS: &str = "regtest/functions-1";
const SHAPES: &str = "regtest/shapes-1";
/// The functions of less code than this are quickly found again.
const WORTH_KEEPING: u64 = 2 << 20;

fn path_in(kind: &str, name: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let folder = chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    (!name.contains('/')).then(|| folder.join(kind).join(name))
}

/// A stripped copy has the same build id, and fewer symbols to find functions by. Other builds may
/// have been given the same id too, and a list that is not theirs would put breakpoints inside instructions.
fn functions_path(module: &Module) -> Option<PathBuf> {
    if module.code_size() <= WORTH_KEEPING {
        return None;
    }
    let index = module.unwind_tables().and_then(|tables| tables.index);
    let layout = index.map_or_else(|| module.hash_of_code(), |(_, starts)| stable_hash(starts));
    let (build_id, size) = (module.build_id(), module.elf.bytes.len());
    path_in(FUNCTIONS, &format!("{build_id}-{size}-{layout:016x}"))
}

pub fn read_functions(module: &Module) -> Option<Vec<Function>> {
    let words = load(&functions_path(module)?)?;
    let functions = words
        .as_chunks()
        .0
        .iter()
        .map(|&[start, end, is_delimited]| Function {
            extent: start..end,
            is_delimited: is_delimited == 1,
        });
    Some(functions.collect())
}

pub fn write_functions(module: &Module, functions: &[Function]) -> Option<()> {
    let words = |function: &Function| {
        [
            function.extent.start,
            function.extent.end,
            function.is_delimited.into(),
        ]
    };
    save(functions_path(module)?, functions.iter().flat_map(words))
}

pub fn read_shapes(build_id: &str) -> Option<Vec<u64>> {
    load(&path_in(SHAPES, build_id)?)
}

pub fn write_shapes(build_id: &str, shapes: impl Iterator<Item = u64>) -> Option<()> {
    save(
        path_in(SHAPES, build_id).filter(|path| !path.exists())?,
        shapes,
    )
}

fn load(path: &Path) -> Option<Vec<u64>> {
    // Reading a pipe or a device might never end.
    decode(&path.is_file().then(|| std::fs::read(path))?.ok()?)
}

fn save(path: PathBuf, words: impl Iterator<Item = u64>) -> Option<()> {
    std::fs::create_dir_all(path.parent()?).ok()?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
    file.write_all(&encode(words)).ok()?;
    file.persist(path).ok().map(drop)
}

/// The words, and then a hash of those.
fn encode(words: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    bytes.extend(stable_hash(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<Vec<u64>> {
    let (body, hash) = bytes.split_last_chunk()?;
    let words = body.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    (stable_hash(body) == u64::from_le_bytes(*hash)).then(|| words.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_comes_back_whole_or_not_at_all() {
        let words = [16, 48, 1, 64, 70, 0];
        let mut bytes = encode(words.into_iter());
        assert_eq!(decode(&bytes).unwrap(), words);
        assert!(decode(&bytes[..32]).is_none() && decode(&[]).is_none());
        bytes[3] ^= 1;
        assert!(decode(&bytes).is_none());
    }
}
