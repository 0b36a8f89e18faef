//! Counts lines, words and bytes, as `wc` does in a UTF-8 locale.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use capsule_guest::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

capsule_guest::export!(|capsule| capsule.tool(
    "count",
    "Count the lines, words and bytes of a file, of every file beneath a folder, or of some text.",
    count
));

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// A file or folder, relative to the workspace. Give either this or `text`.
    path: Option<PathBuf>,
    /// The text to count.
    text: Option<String>,
}

#[derive(Default, Serialize)]
struct Counts {
    lines: u64,
    words: u64,
    bytes: u64,
    /// What a folder holds but the capsule may not read, such as `.env`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    skipped: Vec<PathBuf>,
}

fn count(arguments: Arguments) -> Result<Counts> {
    let mut counts = Counts::default();
    match (arguments.path, arguments.text) {
        (Some(path), None) => counts.add_path(path)?,
        (None, Some(text)) => counts.add_bytes(text.as_bytes(), &mut false),
        _ => return Err("give either `path` or `text`".into()),
    }
    Ok(counts)
}

impl Counts {
    fn add_path(&mut self, root: PathBuf) -> Result<()> {
        let failed = |path: &Path, error| format!("{}: {error}", path.display());
        let is_folder = fs::metadata(&root).map_err(|error| failed(&root, error))?.is_dir();
        let mut pending = vec![(root.clone(), is_folder)];
        let mut buffer = vec![0; 1 << 16];
        while let Some((path, is_folder)) = pending.pop() {
            let outcome =
                if is_folder { list(&path, &mut pending) } else { self.add_file(&path, &mut buffer) };
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && path != root => {
                    self.skipped.push(path)
                }
                outcome => outcome.map_err(|error| failed(&path, error))?,
            }
        }
        self.skipped.sort();
        Ok(())
    }

    fn add_file(&mut self, path: &Path, buffer: &mut [u8]) -> io::Result<()> {
        let mut file = File::open(path)?;
        let (mut held, mut in_word) = (0, false);
        loop {
            let end = held + file.read(&mut buffer[held..])?;
            if end == held {
                self.add_bytes(&buffer[..end], &mut in_word);
                return Ok(());
            }
            // The last character may go on in the next read, so it is held back.
            let cut = (end.saturating_sub(3)..end).rfind(|&index| buffer[index] >= 0xc0).unwrap_or(end);
            self.add_bytes(&buffer[..cut], &mut in_word);
            buffer.copy_within(cut..end, 0);
            held = end - cut;
        }
    }

    /// Control characters and bytes that are not UTF-8 neither start a word nor end one.
    fn add_bytes(&mut self, bytes: &[u8], in_word: &mut bool) {
        let (mut lines, mut words, mut inside) = (0, 0, *in_word);
        let mut add = |c: char| {
            let (space, visible) = (c.is_whitespace() & (c != '\u{85}'), !c.is_control());
            lines += u64::from(c == '\n');
            words += u64::from(visible & !space & !inside);
            inside = !space & (visible | inside);
        };
        match str::from_utf8(bytes) {
            Ok(text) => text.chars().for_each(&mut add),
            Err(_) => bytes.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).for_each(&mut add),
        }
        (self.lines, self.words, *in_word) = (self.lines + lines, self.words + words, inside);
        self.bytes += bytes.len() as u64;
    }
}

/// Symlinks are left out, so that nothing is counted twice.
fn list(folder: &Path, pending: &mut Vec<(PathBuf, bool)>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_dir() || kind.is_file() {
            pending.push((entry.path(), kind.is_dir()));
        }
    }
    Ok(())
}
