//! Copies and checksums of file content that preserve holes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

const BLOCK_BYTES: usize = 4096;
const BUFFER_BYTES: u64 = 256 << 10;

pub(crate) fn read_range(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
}

/// The parts of `range` in `file` that are not holes.
pub(crate) fn find_data_ranges(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut position) = (Vec::new(), range.start);
    while position < range.end {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(position)) {
            Ok(start) if start < range.end => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno.into()),
        };
        position = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.min(range.end);
        ranges.push(start..position);
    }
    Ok(ranges)
}

/// Copies the data in `range` of `source` to `offset` in `destination`, and skips the holes.
pub(crate) fn copy_data(
    mut source: &File,
    range: Range<u64>,
    mut destination: &File,
    offset: u64,
) -> io::Result<()> {
    for Range { start, end } in find_data_ranges(source, range.clone())? {
        source.seek(SeekFrom::Start(start))?;
        destination.seek(SeekFrom::Start(offset + start - range.start))?;
        // This uses `copy_file_range`, which makes a reflink where the file system supports that.
        if io::copy(&mut source.take(end - start), &mut destination)? < end - start {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

/// Blocks of zeros are skipped, so a hole has the same checksum whether or not it is allocated.
fn hash_blocks(hasher: &mut crc32fast::Hasher, offset: u64, bytes: &[u8]) {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    for (block, offset) in bytes.chunks(BLOCK_BYTES).zip((offset..).step_by(BLOCK_BYTES)) {
        if *block != ZEROS[..block.len()] {
            hasher.update(&offset.to_le_bytes());
            hasher.update(block);
        }
    }
}

pub(crate) fn checksum_bytes(bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hash_blocks(&mut hasher, 0, bytes);
    hasher.finalize()
}

/// Equals [`checksum_bytes`] of the first `length` bytes of `file`.
pub(crate) fn checksum_file(file: &File, length: u64) -> io::Result<u32> {
    let (mut hasher, mut position, block_bytes) = (crc32fast::Hasher::new(), 0, BLOCK_BYTES as u64);
    for range in find_data_ranges(file, 0..length)? {
        position = position.max(range.start / block_bytes * block_bytes);
        let end = range.end.next_multiple_of(block_bytes).min(length);
        while position < end {
            let bytes = read_range(file, position..end.min(position + BUFFER_BYTES))?;
            hash_blocks(&mut hasher, position, &bytes);
            position += bytes.len() as u64;
        }
    }
    Ok(hasher.finalize())
}
