//! Keeps a large library's list of functions in the user's cache folder, since finding them means
//! decoding all of it. A cache that cannot be read or written only costs that time.

use std::io::Write;
use std::path::PathBuf;

use super::Module;
use super::functions::Function;
use crate::finding::stable_hash;

/// The name changes whenever the way of finding functions does.
const FOLDER: &str = "regtest/functions-1";
const WORTH_KEEPING: u64 = 2 << 20;

/// A stripped copy has the same build id, and fewer symbols to find functions by.
fn path_of(module: &Module) -> Option<PathBuf> {
    (module.code_size() > WORTH_KEEPING).then_some(())?;
    let chosen = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let folder = chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(
        folder
            .join(FOLDER)
            .join(format!("{}-{}", module.build_id(), module.elf.bytes.len())),
    )
}

pub fn read(module: &Module) -> Option<Vec<Function>> {
    decode(&std::fs::read(path_of(module)?).ok()?)
}

pub fn write(module: &Module, functions: &[Function]) -> Option<()> {
    let path = path_of(module)?;
    std::fs::create_dir_all(path.parent()?).ok()?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
    file.write_all(&encode(functions)).ok()?;
    file.persist(path).ok().map(drop)
}

/// Three words for each function, and then a hash of those.
fn encode(functions: &[Function]) -> Vec<u8> {
    let words = functions.iter().flat_map(|function| {
        [
            function.extent.start,
            function.extent.end,
            function.is_delimited.into(),
        ]
    });
    let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    bytes.extend(stable_hash(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<Vec<Function>> {
    let (body, hash) = bytes.split_last_chunk()?;
    (stable_hash(body) == u64::from_le_bytes(*hash)).then_some(())?;
    let functions = body
        .as_chunks::<8>()
        .0
        .as_chunks::<3>()
        .0
        .iter()
        .map(|words| {
            let [start, end, is_delimited] = words.map(u64::from_le_bytes);
            Function {
                extent: start..end,
                is_delimited: is_delimited == 1,
            }
        });
    Some(functions.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_comes_back_whole_or_not_at_all() {
        let functions = [(16..48, true), (64..70, false)].map(|(extent, is_delimited)| Function {
            extent,
            is_delimited,
        });
        let mut bytes = encode(&functions);
        assert_eq!(decode(&bytes).unwrap(), functions);
        assert!(decode(&bytes[..32]).is_none() && decode(&[]).is_none());
        bytes[3] ^= 1;
        assert!(decode(&bytes).is_none());
    }
}
