//! The reflogs in a reftable. The format is specified in git's `Documentation/technical/reftable`.

use std::io::{self, Read, Write};
use std::ops::Range;

use flate2::bufread::ZlibDecoder;
use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};

const LOG_BLOCK: u8 = b'g';
const BLOCK_HEADER_BYTES: usize = 4;
/// After its copy of the header, the footer has five 64-bit offsets and a CRC-32.
const FOOTER_FIELD_BYTES: usize = 44;
/// The bounds on what a guest's table can make the host allocate.
const MAX_INFLATED_BYTES: usize = 256 << 20;
const MAX_KEY_BYTES: usize = 4096;

/// A parsed reftable.
pub(crate) struct Reftable<'a> {
    bytes: &'a [u8],
    footer_offset: usize,
    log_blocks: Vec<LogBlock>,
}

struct LogBlock {
    /// The range of its zlib stream in the file, which follows its block header.
    compressed: Range<usize>,
    content: Vec<u8>,
    /// The range in `content` of each record's message.
    messages: Vec<Range<usize>>,
    records: Vec<LogRecord>,
}

struct LogRecord {
    update_index: u64,
    ref_name: Vec<u8>,
    /// The ranges in its block's `content` of [`LogEntry::header`] and [`LogEntry::message`]. `None` is a deletion.
    entry: Option<[Range<usize>; 2]>,
}

#[derive(PartialEq)]
pub(crate) struct LogEntry {
    /// The object ids, the committer and the time.
    header: Vec<u8>,
    pub message: Vec<u8>,
}

impl<'a> Reftable<'a> {
    pub fn parse(bytes: &'a [u8]) -> io::Result<Self> {
        Self::try_parse(bytes).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "malformed reftable"))
    }

    fn try_parse(bytes: &'a [u8]) -> Option<Self> {
        let (header_length, hash_length) = match (bytes.strip_prefix(b"REFT")?.first()?, bytes.get(24..28)?) {
            (1, _) => (24, 20),
            (2, b"sha1") => (28, 20),
            (2, b"s256") => (28, 32),
            _ => return None,
        };
        let footer_offset = bytes.len().checked_sub(header_length + FOOTER_FIELD_BYTES)?;
        let (body, footer) = bytes.split_at(footer_offset);
        let (checked, checksum) = footer.split_last_chunk::<4>()?;
        if !footer.starts_with(body.get(..header_length)?) || compute_crc(checked) != *checksum {
            return None;
        }
        // The first block starts at offset 0, and includes the file's header.
        let mut block_offset = match body.get(header_length) {
            Some(&LOG_BLOCK) => 0,
            _ => decode_integer(&footer[header_length + 24..][..8]),
        };
        let (mut log_blocks, mut inflated_length) = (Vec::new(), 0);
        while let Some([LOG_BLOCK, rest @ ..]) = body.get(block_offset.max(header_length)..) {
            let start = block_offset.max(header_length) + BLOCK_HEADER_BYTES;
            let length = decode_integer(rest.get(..3)?).checked_sub(start - block_offset)?;
            let (mut decoder, mut content) = (ZlibDecoder::new(&body[start..]), Vec::new());
            decoder.by_ref().take(length as u64 + 1).read_to_end(&mut content).ok()?;
            inflated_length += length;
            if content.len() != length || inflated_length > MAX_INFLATED_BYTES {
                return None;
            }
            block_offset = start + decoder.total_in() as usize;
            log_blocks.push(LogBlock::parse(
                start..block_offset,
                content,
                hash_length,
                &mut inflated_length,
            )?);
        }
        Some(Self { bytes, footer_offset, log_blocks })
    }

    /// Returns each reflog record: its update index and ref name, and its entry unless it is a deletion.
    pub fn list_log_records(&self) -> impl Iterator<Item = ((u64, Vec<u8>), Option<LogEntry>)> {
        self.log_blocks.iter().flat_map(|block| {
            block.records.iter().map(|record| {
                let entry = record.entry.clone().map(|ranges| {
                    let [header, message] = ranges.map(|range| block.content[range].to_vec());
                    LogEntry { header, message }
                });
                ((record.update_index, record.ref_name.clone()), entry)
            })
        })
    }

    /// Returns a copy in which `mask_message` has been applied to each reflog message, or `None` if that changes
    /// none. The copy has the same size, since git maps the number of bytes that `stat` reports.
    pub fn mask_messages(&self, mask_message: fn(Vec<u8>) -> Option<Vec<u8>>) -> io::Result<Option<Vec<u8>>> {
        let Some(first_block) = self.log_blocks.first() else { return Ok(None) };
        let mut copy = self.bytes[..first_block.compressed.start - BLOCK_HEADER_BYTES].to_vec();
        let mut is_changed = false;
        for block in &self.log_blocks {
            let masked = block.mask_messages(mask_message)?;
            is_changed |= masked.is_some();
            copy.extend(&self.bytes[block.compressed.start - BLOCK_HEADER_BYTES..block.compressed.start]);
            copy.extend(masked.as_deref().unwrap_or(&self.bytes[block.compressed.clone()]));
        }
        copy.resize(self.footer_offset, 0);
        // The log index has the old offsets. It is optional, so its offset, the footer's last, is cleared.
        copy.extend(&self.bytes[self.footer_offset..self.bytes.len() - 12]);
        copy.extend([0; 8]);
        copy.extend(compute_crc(&copy[self.footer_offset..]));
        Ok(is_changed.then_some(copy))
    }
}

impl LogBlock {
    /// Adds the size of the decoded records to `inflated_length`.
    fn parse(
        compressed: Range<usize>,
        content: Vec<u8>,
        hash_length: usize,
        inflated_length: &mut usize,
    ) -> Option<Self> {
        let (rest, restart_count) = content.split_last_chunk::<2>()?;
        let records = rest.get(..rest.len().checked_sub(3 * decode_integer(restart_count))?)?;
        let (mut reader, mut key) = (Reader { bytes: records, offset: 0 }, Vec::<u8>::new());
        let (mut messages, mut log_records) = (Vec::new(), Vec::new());
        while reader.offset < records.len() {
            let (prefix_length, suffix_and_type) = (reader.read_varint()?, reader.read_varint()?);
            if prefix_length > key.len() || prefix_length + (suffix_and_type >> 3) > MAX_KEY_BYTES {
                return None;
            }
            key.truncate(prefix_length);
            key.extend(&records[reader.read_range(suffix_and_type >> 3)?]);
            *inflated_length += key.len() + size_of::<LogRecord>();
            let entry = match suffix_and_type & 7 {
                _ if *inflated_length > MAX_INFLATED_BYTES => return None,
                0 => None,
                1 => {
                    let object_ids = reader.read_range(2 * hash_length)?;
                    let (_name, _email) = (reader.read_string()?, reader.read_string()?);
                    let (_time, _time_zone) = (reader.read_varint()?, reader.read_range(2)?);
                    let header = object_ids.start..reader.offset;
                    let message = messages.push_mut(reader.read_string()?).clone();
                    // An entry whose object ids are both zero only marks that the reflog exists.
                    records[object_ids].iter().any(|byte| *byte != 0).then_some([header, message])
                }
                _ => return None,
            };
            if let Some(([ref_name @ .., 0], inverted_index)) = key.split_last_chunk::<8>() {
                let update_index = !u64::from_be_bytes(*inverted_index);
                log_records.push(LogRecord { update_index, ref_name: ref_name.to_vec(), entry });
            }
        }
        Some(Self { compressed, content, messages, records: log_records })
    }

    /// Returns the block's masked zlib stream, which is no longer than the original, or `None` if nothing is masked.
    fn mask_messages(&self, mask_message: fn(Vec<u8>) -> Option<Vec<u8>>) -> io::Result<Option<Vec<u8>>> {
        let (mut content, mut masked_messages) = (self.content.clone(), Vec::new());
        for message in &self.messages {
            if let Some(masked) = mask_message(content[message.clone()].to_vec()) {
                content[message.clone()].copy_from_slice(&masked);
                masked_messages.push(message.clone());
            }
        }
        if masked_messages.is_empty() {
            return Ok(None);
        }
        // While the stream is too long, whole messages are masked, which compress better.
        for messages in [&[][..], &masked_messages[..], &self.messages[..]] {
            for message in messages {
                content[message.clone()]
                    .iter_mut()
                    .filter(|byte| **byte != b'\n')
                    .for_each(|byte| *byte = b'*');
            }
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::best());
            encoder.write_all(&content)?;
            let stream = encoder.finish()?;
            if stream.len() <= self.compressed.len() {
                return Ok(Some(stream));
            }
        }
        Err(io::Error::other(format!("a masked reftable block exceeds {} bytes", self.compressed.len())))
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl Reader<'_> {
    fn read_range(&mut self, length: usize) -> Option<Range<usize>> {
        let end = self.offset.checked_add(length).filter(|end| *end <= self.bytes.len())?;
        Some(std::mem::replace(&mut self.offset, end)..end)
    }

    fn read_string(&mut self) -> Option<Range<usize>> {
        let length = self.read_varint()?;
        self.read_range(length)
    }

    /// Reads an integer in the encoding of a pack file's offsets.
    fn read_varint(&mut self) -> Option<usize> {
        let mut value = 0usize;
        loop {
            let byte = self.bytes[self.read_range(1)?.start];
            value |= usize::from(byte & 0x7f);
            if byte & 0x80 == 0 {
                return Some(value);
            }
            value = value.checked_add(1)?.checked_mul(0x80)?;
        }
    }
}

fn decode_integer(big_endian: &[u8]) -> usize {
    big_endian.iter().fold(0, |value, byte| value << 8 | usize::from(*byte))
}

fn compute_crc(bytes: &[u8]) -> [u8; 4] {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum().to_be_bytes()
}
