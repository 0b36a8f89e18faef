//! Reads small files to find the credentials whose names do not reveal them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use capsule_policy::git_index::parse_index;
use capsule_policy::protected::EntryKind;
use capsule_policy::protected::content::{Finding, MAX_SCANNED_BYTES, has_new_credential, scan_content};
use parking_lot::Mutex;
use rustix::fs::Timespec;

use crate::attributes::Attributes;
use crate::git::repository::Repository;

/// No credential that the scan recognizes fits in a smaller file.
const MIN_SCANNED_BYTES: u64 = 12;
const MAX_CACHED_FILES: usize = 1 << 18;
/// A change within this long of the previous one may leave a file's ctime as it was.
const TIMESTAMP_GRANULARITY: Duration = Duration::from_millis(20);

/// A device, an inode number, a ctime and a size.
type FileVersion = ((u64, u64), (i64, i64), u64);

/// Scans each version of a file once.
#[derive(Debug, Default)]
pub struct ContentScanner {
    findings: Mutex<HashMap<FileVersion, Option<Finding>>>,
    /// The object id of each path in the last git index that was read.
    last_index: Mutex<Option<(FileVersion, Arc<ObjectIds>)>>,
}

type ObjectIds = HashMap<Vec<u8>, Vec<u8>>;

fn get_version(attributes: &Attributes) -> FileVersion {
    (attributes.identity, (attributes.changed.tv_sec, attributes.changed.tv_nsec), attributes.size)
}

/// Whether the file's next change is certain to give it another ctime.
fn is_stable(Attributes { changed: Timespec { tv_sec, tv_nsec }, .. }: &Attributes) -> bool {
    let granularity = if *tv_nsec == 0 { Duration::from_secs(2) } else { TIMESTAMP_GRANULARITY };
    SystemTime::UNIX_EPOCH + Duration::new(*tv_sec as u64, *tv_nsec as u32) + granularity < SystemTime::now()
}

impl ContentScanner {
    /// Classifies the regular file at the canonical path `path`, which has `attributes` and which `open` opens.
    pub fn classify_file(
        &self,
        path: &Path,
        attributes: &Attributes,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<EntryKind> {
        if !(MIN_SCANNED_BYTES..=MAX_SCANNED_BYTES).contains(&attributes.size) {
            return Ok(EntryKind::File);
        }
        let read_content = || {
            let mut content = Vec::with_capacity(attributes.size as usize + 1);
            open()?.take(MAX_SCANNED_BYTES).read_to_end(&mut content).map(|_| content)
        };
        // The result depends on the name, and a rename changes the ctime. Hard links share one.
        let is_cacheable = attributes.links == 1 && is_stable(attributes);
        let cached = self.findings.lock().get(&get_version(attributes)).copied();
        let finding = match cached {
            Some(finding) => finding,
            None => match read_content() {
                // The guest cannot read it either.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(EntryKind::File),
                content => scan_content(&path.file_name().unwrap_or_default().to_string_lossy(), &content?),
            },
        };
        if is_cacheable && cached.is_none() {
            let mut findings = self.findings.lock();
            if findings.len() >= MAX_CACHED_FILES {
                findings.clear();
            }
            findings.insert(get_version(attributes), finding);
        }
        Ok(match finding {
            None => EntryKind::File,
            Some(Finding::PrivateKey) => EntryKind::PrivateKey,
            Some(Finding::Secret) => {
                EntryKind::Secret { is_tracked: self.is_tracked(path, &read_content()?).unwrap_or(false) }
            }
        })
    }

    /// Whether each credential in `content` is also in the blob that git's index has for `path`. A guest with the git grant
    /// can add any path to the index, but it cannot write a blob with a credential that it has never read.
    fn is_tracked(&self, path: &Path, content: &[u8]) -> Option<bool> {
        let (work_tree, repository) = path
            .ancestors()
            .skip(1)
            .find_map(|directory| Some((directory, Repository::at(directory).ok()??)))?;
        let object_ids = self.read_index(&repository.get_index_path())?;
        let object_id = object_ids.get(path.strip_prefix(work_tree).ok()?.as_os_str().as_encoded_bytes())?;
        let object_id = gix_hash::ObjectId::try_from(object_id.as_slice()).ok()?;
        let blob = repository.read_blob(object_id, MAX_SCANNED_BYTES)?;
        Some(!has_new_credential(&path.file_name()?.to_string_lossy(), content, &blob))
    }

    fn read_index(&self, path: &Path) -> Option<Arc<ObjectIds>> {
        const MAX_INDEX_BYTES: u64 = 128 << 20;
        let attributes = Attributes::from(&rustix::fs::lstat(path).ok()?);
        let (version, mut last_index) = (get_version(&attributes), self.last_index.lock());
        if last_index.as_ref().is_none_or(|(last_version, _)| *last_version != version) {
            let is_readable =
                attributes.kind == rustix::fs::FileType::RegularFile && attributes.size <= MAX_INDEX_BYTES;
            let bytes = is_readable.then(|| fs::read(path).ok())??;
            let entries = parse_index(&bytes).unwrap_or_default().into_iter();
            *last_index = Some((
                version,
                Arc::new(entries.map(|entry| (entry.path, entry.object_id.to_vec())).collect()),
            ));
        }
        last_index.as_ref().map(|(_, object_ids)| object_ids.clone())
    }
}
