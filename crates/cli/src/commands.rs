//! What each subcommand does.

pub mod add;
mod approvals;
pub mod approve;
pub mod audit;
mod build;
mod call;
mod changes;
pub mod connect;
mod doctor;
mod entry_changes;
pub mod events;
mod grant;
pub mod identity;
pub mod import;
mod inspect;
mod install;
pub mod line;
mod login;
mod logs;
mod manual;
pub mod new;
mod pack;
mod prompt;
mod remove;
pub mod review;
mod sdk;
mod search;
pub mod secret;
pub mod serve;
mod status;
mod team;
pub mod token;
mod undo;
mod uninstall;
mod update;
pub mod wrap;

use std::sync::Arc;

use anyhow::{Result, ensure};
use capsule_host::{Caller, Grant, Host};

use crate::commands::line::Command;
use crate::{screen, terminal};

pub async fn run(command: Command, host: Arc<Host>, caller: Caller) -> Result<()> {
    match command {
        Command::Run { dir, call, approval, wrapping } => {
            let (mut terms, mut extractor) = (approval.terms(None), approval.create_token_extractor());
            let wrapping = wrap::Wrapping {
                allow_fetch: approval.allow_fetch,
                ..wrap::Wrapping::of(&dir, wrapping, &terms)?
            };
            let verified = wrapping
                .verify_without_tokens(&host, &caller, &mut terms, &mut extractor, approval.consent.yes)
                .await?;
            call::trial(&host, &caller, verified, terms, &extractor.secrets, &call, approval.consent).await
        }
        Command::Add(options) => add::add(&host, &caller, options).await,
        Command::Catalogue(listing) => inspect::catalogue(listing.format),
        Command::Search { word, listing } => search::run(&host, &caller, &word, listing.format).await,
        Command::Login { capsule, options } => {
            login::log_in(&host, &caller, host.catalog()?.capsule(&capsule)?, &options).await
        }
        Command::Logout { capsule } => login::log_out(&host, &caller, &capsule),
        Command::Update(options) => update::run(&host, &caller, options).await,
        Command::Outdated(listing) => update::outdated(&host, &caller, listing.format).await,
        Command::Status(listing) => status::run(&host, listing.format).await,
        Command::Logs(options) => logs::run(&host, &caller, &options),
        Command::Export(options) => team::export(&host, &caller, &options),
        Command::Sync(options) => team::sync(&host, &caller, &options).await,
        Command::Review(options) => review::run(&host, &caller, &options),
        Command::Changes(options) => changes::run(&host, &caller, &options),
        Command::Undo(options) => undo::run(&host, &caller, options).await,
        Command::Approvals => approvals::run(&host).await,
        Command::Call(call) => call::installed(&host, &caller, &call).await,
        Command::Serve(options) => serve::run(host, caller, options).await,
        Command::Prompt { message, listing } => prompt::run(&host, &caller, &message, listing.format).await,
        Command::Publish(options) => events::publish(&host, &caller, options).await,
        Command::Watch(options) => events::watch(&host, &caller, options).await,
        Command::Uplinks(listing) => events::uplinks(&host, listing.format).await,
        Command::Identity(action) => identity::run(&host, &caller, action),
        Command::Connect(args) => connect::run(&host, &caller, &args),
        Command::Import(args) => import::run(&host, &caller, &args).await,
        Command::List(listing) => inspect::list(&host, listing.format).await,
        Command::Show { capsule, listing } => inspect::show(&host, &capsule, listing.format),
        Command::Remove(options) => remove::run(&host, &caller, &options),
        Command::Uninstall(options) => uninstall::run(&host, &caller, &options),
        Command::Grant { capsule, secret, grants } => grant::run(&host, &caller, &capsule, secret, &grants),
        Command::Revoke { capsule, all, grants } => {
            ensure!(
                all == grants.grant().is_empty(),
                "say what to revoke, such as --fs-read cwd://, or else --all"
            );
            let everything = host.catalog()?.policy().capsules.get(&capsule).map(Grant::held_under);
            host.operator().revoke(
                &caller,
                &capsule,
                &everything.filter(|_| all).unwrap_or(grants.grant()),
            )?;
            inspect::report_grants(&host, &capsule)
        }
        Command::Secret(action) => secret::run(&host, &caller, &action),
        Command::Token(action) => token::run(&host, &caller, &action),
        Command::Audit(query) => audit::run(&host, &query),
        Command::Doctor(listing) => doctor::run(&host, listing.format).await,
        Command::New { dir, lang, runtime } => new::run(&dir, lang, runtime),
        Command::Build { dir } => build::run(&host, host.state().programs(&caller), &dir),
        Command::Check { dir } => {
            let proposal = host
                .admission()
                .propose_trial(&caller, build::verify(&host, &caller, &dir)?, &Default::default())
                .await?;
            Ok(terminal::print_result(&screen::summary(proposal.capsule()))?)
        }
        Command::Pack { dir, output } => pack::pack(&host, &caller, &dir, output).await,
        Command::Push { dir, to } => pack::push(&host, &caller, &dir, &to).await,
        Command::Approve(args) => approve::run(&host, &caller, args),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::page(),
        Command::DshHost => capsule_serve::dsh::serve(host, crate::screen::whole).await,
        Command::CompileWorker { .. } | Command::EnterWorker { .. } => unreachable!("a worker opens no host"),
    }
}
