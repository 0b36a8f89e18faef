//! Parses versions 2 to 4 of git's index file, as `gitformat-index` specifies them.

const HEADER_BYTES: usize = 12;
const STAT_BYTES: usize = 40;
const MODE_OFFSET: usize = 24;
const EXTENDED_FLAG: u8 = 0x40;
/// The lengths of SHA-1 and SHA-256. The file does not say which it uses.
const OBJECT_ID_LENGTHS: [usize; 2] = [20, 32];

/// One entry, without the file metadata that git caches in it.
#[derive(Debug, PartialEq, Eq)]
pub struct IndexEntry<'a> {
    /// The path relative to the work tree.
    pub path: Vec<u8>,
    /// The id of the staged content.
    pub object_id: &'a [u8],
    mode: &'a [u8],
    flags: &'a [u8],
}

/// Returns `None` if `index` is invalid, or is a split index, whose entries are in another file.
pub fn parse_index(index: &[u8]) -> Option<Vec<IndexEntry<'_>>> {
    OBJECT_ID_LENGTHS.into_iter().find_map(|id_length| parse_entries(index, id_length))
}

fn parse_entries(index: &[u8], id_length: usize) -> Option<Vec<IndexEntry<'_>>> {
    let read_u32 = |offset: usize| Some(u32::from_be_bytes(*index.get(offset..)?.first_chunk()?) as usize);
    let version = read_u32(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let (mut entries, mut offset) = (Vec::<IndexEntry<'_>>::new(), HEADER_BYTES);
    for _ in 0..read_u32(8)? {
        let (stat, rest) = index.get(offset..)?.split_at_checked(STAT_BYTES)?;
        let (object_id, rest) = rest.split_at_checked(id_length)?;
        let (flags, mut rest) =
            rest.split_at_checked(if rest.first()? & EXTENDED_FLAG == 0 { 2 } else { 4 })?;
        let mut path = Vec::new();
        if version == 4 {
            // The path continues the previous one, less this many bytes.
            let removed_length;
            (removed_length, rest) = read_varint(rest)?;
            let previous = entries.last().map_or(&[][..], |entry| &entry.path);
            path.extend_from_slice(&previous[..previous.len().checked_sub(removed_length)?]);
        }
        let suffix_length = rest.iter().position(|byte| *byte == 0)?;
        path.extend_from_slice(&rest[..suffix_length]);
        // Without this bound, repeated prefixes would take quadratic memory.
        if path.len() > 4096 {
            return None;
        }
        entries.push(IndexEntry { path, object_id, mode: &stat[MODE_OFFSET..MODE_OFFSET + 4], flags });
        let length = index.len() - rest.len() + suffix_length + 1 - offset;
        offset += if version == 4 { length } else { length.next_multiple_of(8) };
    }
    // The extensions must end exactly at the trailing checksum, which confirms `id_length`.
    while offset + id_length < index.len() && !index[offset..].starts_with(b"link") {
        offset += 8 + read_u32(offset + 4)?;
    }
    (offset + id_length == index.len()).then_some(entries)
}

/// Decodes the offset encoding of `gitformat-pack`, and returns the remaining bytes too.
fn read_varint(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (encoded, rest) = bytes.split_at(bytes.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1);
    Some((
        encoded.iter().map(|byte| usize::from(byte & 0x7f)).reduce(|value, low| ((value + 1) << 7) + low)?,
        rest,
    ))
}
