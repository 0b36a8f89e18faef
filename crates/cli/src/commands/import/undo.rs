//! `capsule import --undo`.

use anyhow::{Result, ensure};
use capsule_host::policy::Escaped;

use super::originals::Original;
use super::{Import, questions};
use crate::clients::entry::list_served_capsules;
use crate::clients::file::ConfigFile;
use crate::clients::scan::scan_clients;

impl Import<'_> {
    pub(super) fn undo(&self) -> Result<()> {
        let path = Escaped(self.servers.path.display());
        let mut originals = self.originals.all()?;
        originals.retain(|original| original.is_from(&self.servers) && self.selects(&original.name));
        for name in &self.args.names {
            ensure!(
                originals.iter().any(|original| original.name == *name),
                "`{name}` was not imported from {path}"
            );
        }
        if originals.is_empty() {
            eprintln!("Nothing was imported from {path}.");
        }
        let mut failed = Vec::new();
        for original in &originals {
            let name = Escaped(&original.name);
            let question = format!("Let {name} run without a sandbox again, with its tokens in {path}?");
            if (self.args.yes || questions::agrees(&question)?)
                && let Err(why) = self.restore(original)
            {
                eprintln!("Did not restore {name}: {}", Escaped(format_args!("{why:#}")));
                failed.push(original.name.as_str());
            }
        }
        ensure!(failed.is_empty(), "not restored: {}", failed.join(", "));
        Ok(())
    }

    fn restore(&self, original: &Original) -> Result<()> {
        let Original { name, capsule, .. } = original;
        ConfigFile::update(&self.servers.path, |text| original.restore_in_text(self.host, text))?;
        self.originals.forget(original)?;
        eprintln!("Restored {}.", Escaped(name));
        let remaining = self.originals.all()?;
        if !self.is_installed(original) || remaining.iter().any(|other| other.capsule == *capsule) {
            return Ok(());
        }
        let tables = remaining.iter().chain([original]).map(Original::servers).collect();
        let entries = scan_clients(self.host, self.caller, tables).entries;
        if let Some(entry) =
            entries.iter().find(|entry| list_served_capsules(&entry.value).contains(&&**capsule))
        {
            let location = entry.servers.describe_entry(&entry.name);
            eprintln!("Kept the capsule {capsule}, because {} starts it.", Escaped(location));
            return Ok(());
        }
        self.host.operator().remove(self.caller, capsule)?;
        eprintln!(
            "Removed the capsule {capsule}. `capsule remove {capsule} --purge` deletes what it stored."
        );
        Ok(())
    }
}
