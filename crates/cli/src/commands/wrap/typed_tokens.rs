//! The tokens that the operator types into the source, the variables or the arguments of `add` and `run`.

use anyhow::{Result, ensure};
use capsule_host::policy::EnvName;
use capsule_host::policy::token_detection::has_url_credentials;
use capsule_host::{Caller, Host, PackSource, Terms, Verified};

use super::{Wrapping, is_capsule};
use crate::tokens::{self, TokenExtractor, derive_variable_name, format_reference};

impl Wrapping {
    /// As [`Self::verify`], after moving each token into `extractor`.
    pub async fn verify_without_tokens(
        mut self,
        host: &Host,
        caller: &Caller,
        terms: &mut Terms,
        extractor: &mut TokenExtractor,
        yes: bool,
    ) -> Result<Verified> {
        let has_manifest = is_capsule(self.source.as_ref()) || PackSource::parse(&self.source).is_some();
        let is_remote_server = self.is_remote() && !has_manifest;
        // A download's address cannot refer to a secret. The message omits it, since it holds the credential.
        ensure!(
            !(self.flags.with.iter())
                .chain((!is_remote_server).then_some(&self.source))
                .any(|address| has_url_credentials(address)),
            "the address of a package holds a login or a token, which would be stored and shown; \
             put that in your package manager's settings, or download the package and add its path"
        );
        if is_remote_server {
            self.source = extractor.extract_from_url(&self.source);
        }
        if !has_manifest {
            self.extract_tokens(terms, extractor)?;
        }
        let verified = self.verify(host, caller, terms, yes).await?;
        extractor.extract_for_verified(verified, terms)
    }

    fn extract_tokens(&mut self, terms: &mut Terms, extractor: &mut TokenExtractor) -> Result<()> {
        let declared: Vec<EnvName> = self.entry.secrets().map(|(key, _)| key.clone()).collect();
        extractor.extract_from_variables(terms, |key| declared.contains(key))?;
        for (name, value) in
            self.flags.config.iter_mut().filter(|(name, value)| tokens::is_token(name, value))
        {
            let key = derive_variable_name(name)?;
            if extractor.choose_destination(&key, terms, declared.contains(&key))? {
                extractor.secrets.insert(key.clone(), std::mem::replace(value, format_reference(&key)));
            }
        }
        let args = &mut self.flags.args;
        // A reference that the operator typed gets its value later.
        let typed_arguments = args.join(" ");
        let is_taken = |key: &EnvName| {
            terms.grant.env.contains_key(key) || typed_arguments.contains(&format_reference(key))
        };
        for key in extractor.extract_from_arguments(args, &declared, is_taken)? {
            if !extractor.choose_destination(&key, terms, declared.contains(&key))? {
                let value = extractor.secrets.remove(&key).unwrap_or_default();
                args.iter_mut()
                    .for_each(|argument| *argument = argument.replace(&format_reference(&key), &value));
            }
        }
        Ok(())
    }
}
