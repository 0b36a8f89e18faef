//! A client's table of MCP servers. Edits splice the text, so every other byte stays, and each is
//! read back before it is accepted.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::file::ConfigFile;
use super::{json, toml};

#[derive(Clone, Copy)]
pub enum Syntax {
    Json,
    Toml,
}

pub struct Servers {
    pub path: PathBuf,
    pub syntax: Syntax,
    /// The keys that lead to the table.
    pub table: Vec<String>,
    /// The folders of the one project that it is for. None if it is for all.
    pub projects: Vec<PathBuf>,
}

impl Servers {
    /// The table at the keys `table` in the file `path`. Only Codex's key is in a TOML file.
    pub fn at(path: PathBuf, table: Vec<String>) -> Self {
        let syntax = if table == ["mcp_servers"] { Syntax::Toml } else { Syntax::Json };
        Self { path, syntax, table, projects: Vec::new() }
    }

    /// Names the entry `name` and its location, unescaped.
    pub fn describe_entry(&self, name: &str) -> String {
        match &self.table[..] {
            [_, project, _] => format!("`{name}` in {}, for {project}", self.path.display()),
            _ => format!("`{name}` in {}", self.path.display()),
        }
    }

    /// The entries that the file has now.
    pub fn read(&self) -> Result<Map<String, Value>> {
        let text = ConfigFile::read(&self.path)?.text;
        self.entries(&text).with_context(|| format!("cannot read {}", self.path.display()))
    }

    pub fn entries(&self, text: &str) -> Result<Map<String, Value>> {
        self.table_in(&mut self.parse(text)?).map(std::mem::take)
    }

    /// An entry as its author wrote it.
    pub fn spelling(&self, text: &str, name: &str) -> Result<Option<String>> {
        match self.syntax {
            Syntax::Json => json::spelling(text, &self.keys(name)),
            Syntax::Toml => toml::spelling(text, &self.table[0], name),
        }
    }

    /// Adds, replaces or, with `None`, removes an entry.
    pub fn set(&self, text: &str, name: &str, entry: Option<&Value>) -> Result<String> {
        if self.entries(text)?.get(name) == entry {
            return Ok(text.to_owned());
        }
        let new = match (self.syntax, entry) {
            (Syntax::Json, Some(entry)) => json::set(text, &self.keys(name), entry),
            (Syntax::Json, None) => json::remove(text, &self.keys(name)),
            (Syntax::Toml, entry) => toml::set(text, &self.table[0], name, entry),
        };
        self.verified(text, new?, name, entry)
    }

    /// As [`Self::set`], with an earlier [`Self::spelling`] of the entry wherever that still fits.
    pub fn restore(&self, text: &str, name: &str, entry: &Value, spelling: &str) -> Result<String> {
        let plain = self.set(text, name, Some(entry))?;
        let spelled = match self.syntax {
            Syntax::Json => json::respell(&plain, &self.keys(name), spelling),
            Syntax::Toml => toml::respell(&plain, &self.table[0], name, spelling),
        };
        Ok(spelled.and_then(|new| self.verified(text, new, name, Some(entry))).unwrap_or(plain))
    }

    fn verified(&self, old: &str, new: String, name: &str, entry: Option<&Value>) -> Result<String> {
        let mut expected = self.parse(old)?;
        let table = self.table_in(&mut expected)?;
        match entry {
            Some(entry) => table.insert(name.to_owned(), entry.clone()),
            None => table.remove(name),
        };
        let read_back = self.parse(&new).and_then(|mut all| self.table_in(&mut all).map(drop).map(|()| all));
        ensure!(
            read_back.is_ok_and(|all| all == expected),
            "`{}` is laid out in a way that Capsule cannot edit safely; {}",
            self.table.join("."),
            match self.syntax {
                Syntax::Json => "check that no key appears twice",
                Syntax::Toml => "give each server a [table] of its own",
            }
        );
        Ok(new)
    }

    pub(super) fn parse(&self, text: &str) -> Result<Value> {
        match self.syntax {
            Syntax::Json => json::parse(text),
            Syntax::Toml => toml::parse(text),
        }
    }

    /// A table that is absent counts as empty.
    fn table_in<'a>(&self, document: &'a mut Value) -> Result<&'a mut Map<String, Value>> {
        let root = document.as_object_mut().context("it does not hold an object")?;
        self.table.iter().try_fold(root, |table, key| {
            let inner = table.entry(key).or_insert_with(|| Map::new().into());
            inner.as_object_mut().with_context(|| format!("`{key}` does not hold named entries"))
        })
    }

    fn keys<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        self.table.iter().map(String::as_str).chain([name]).collect()
    }
}
