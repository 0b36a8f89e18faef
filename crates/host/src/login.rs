//! Logging in to remote servers, by MCP's authorization specification.
//!
//! rmcp has the protocol. Its requests go through a broker, and what it gets is kept with the installation's secrets.

mod http;

use std::sync::Arc;

use capsule_cell::{Rejection, TokenSource};
use capsule_policy::{EscapedLines, Principal};
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, AuthorizationRequest, AuthorizationSession,
    CredentialStore, InMemoryCredentialStore, OAuthClientConfig, StoredCredentials, WWWAuthenticateParams,
};
use serde::{Deserialize, Serialize};
use url::Url;

use self::http::BrokeredClient;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::cells::Cells;
use crate::error::{Error, cannot};
use crate::state::policy_file::PolicyEdit;
use crate::state::secrets_file::{SecretsFile, StoredLogin};

/// The logins of a host's remote servers. Each belongs to one installation and one principal.
#[derive(Clone)]
pub struct Logins {
    pub(crate) cells: Cells,
}

/// How Capsule is known to an authorization server. With none of these, it registers itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OAuthClient {
    /// The id of a client that was registered beforehand.
    pub id: Option<String>,
    /// That client's secret.
    pub secret: Option<String>,
    /// The address of a client metadata document, for servers that take one as an id.
    pub metadata_url: Option<String>,
}

/// A login that waits for the user's browser.
pub struct PendingLogin {
    session: AuthorizationSession,
    credentials: InMemoryCredentialStore,
    http: Arc<BrokeredClient>,
    login: Login,
}

/// All that refreshing a token takes.
#[derive(Serialize, Deserialize)]
struct Login {
    /// What the operator chose, which the next login uses too.
    chosen: OAuthClient,
    client_secret: Option<String>,
    metadata: AuthorizationMetadata,
    resource: String,
    credentials: Option<StoredCredentials>,
}

impl Login {
    fn access_token(&self) -> Option<String> {
        let response = serde_json::to_value(self.credentials.as_ref()?.token_response.as_ref()?).ok()?;
        response["access_token"].as_str().map(str::to_owned)
    }
}

impl PendingLogin {
    /// The page at which the user agrees.
    pub fn url(&self) -> &str {
        self.session.get_authorization_url()
    }
}

impl Logins {
    /// Whether the server has turned `caller` away since their last login.
    pub fn is_wanted(&self, caller: &Caller, capsule: &Active) -> bool {
        SecretsFile::read(&capsule.config.stores.own)
            .is_ok_and(|file| file.challenges.contains_key(&caller.principal))
    }

    /// Forgets that the server has turned `caller` away, so that only a new refusal calls for a login.
    pub fn forget_refusal(&self, caller: &Caller, capsule: &Active) -> Result<(), Error> {
        if self.is_wanted(caller, capsule) {
            self.edit(capsule, |file| Ok(file.challenges.remove(&caller.principal)))?;
        }
        Ok(())
    }

    /// Finds the server's authorization server, and registers with it if need be. The browser is to be sent
    /// back to `redirect_uri`. Without `scopes`, it asks for those that the server names and those that it had.
    pub async fn begin(
        &self,
        caller: &Caller,
        capsule: &Active,
        client: OAuthClient,
        redirect_uri: &str,
        mut scopes: Vec<String>,
    ) -> Result<PendingLogin, Error> {
        let url = capsule.remote_url().ok_or_else(|| failed(capsule, "only a remote server has a login"))?;
        let file = SecretsFile::read(&capsule.config.stores.own)?;
        let (earlier, challenge) =
            (read(&file, &caller.principal).unwrap_or_default(), file.challenges.get(&caller.principal));
        let chosen = Some(client).filter(|client| *client != OAuthClient::default());
        let chosen = chosen.or(earlier.as_ref().map(|earlier| earlier.chosen.clone())).unwrap_or_default();
        let (http, credentials) =
            (BrokeredClient::new(&self.cells, caller, capsule), InMemoryCredentialStore::new());
        let begin = async {
            let mut manager = AuthorizationManager::new_with_oauth_http_client(url, http.clone()).await?;
            manager.set_credential_store(credentials.clone());
            let metadata =
                manager.resolve_metadata_from_challenge(challenge.map(String::as_str)).await?.metadata;
            http.admit(&metadata.authorization_endpoint).await.map_err(AuthError::MetadataError)?;
            manager.set_metadata(metadata.clone());

            let asked = challenge
                .map(|challenge| Url::parse(url).map(|url| WWWAuthenticateParams::parse(challenge, &url)))
                .transpose()?;
            let same_server = earlier.and_then(|earlier| {
                earlier.credentials.filter(|_| earlier.metadata.issuer == metadata.issuer)
            });
            if scopes.is_empty() {
                scopes = manager.select_initial_scopes(&[]).await;
                let had = same_server
                    .into_iter()
                    .flat_map(|credentials| credentials.granted_scopes)
                    .filter(|_| asked.as_ref().is_none_or(|asked| asked.is_insufficient_scope()));
                scopes.extend(had.filter(|scope| !scopes.contains(scope)).collect::<Vec<_>>());
            }
            let takes_document =
                metadata.additional_fields.get("client_id_metadata_document_supported") == Some(&true.into());
            let mut request = AuthorizationRequest::new(redirect_uri)
                .with_initial_scope_selection()
                .with_scopes(scopes.clone());
            (request.client_id, request.client_secret) = (chosen.id.clone(), chosen.secret.clone());
            request.client_metadata_url = chosen.metadata_url.clone().filter(|_| takes_document);
            if request.client_id.is_none() && request.client_metadata_url.is_none() {
                let registered = manager
                    .register_client(
                        "Capsule",
                        redirect_uri,
                        &Vec::from_iter(scopes.iter().map(String::as_str)),
                    )
                    .await;
                let registered = registered.map_err(|error| {
                    AuthError::RegistrationFailed(format!(
                        "{}. Register a client there, and pass --client-id. If the server takes a token instead, pass --header 'Authorization: Bearer ${{TOKEN}}'",
                        error.to_string().replace("Registration failed: ", "")
                    ))
                })?;
                (request.client_id, request.client_secret) =
                    (Some(registered.client_id), registered.client_secret);
            }
            let client_secret = request.client_secret.clone();
            let session = AuthorizationSession::new(manager, request).await.map_err(|(_, error)| error)?;
            let page = Url::parse(session.get_authorization_url())?;
            let resource = page
                .query_pairs()
                .find(|(name, _)| name == "resource")
                .map_or(url.to_owned(), |(_, value)| value.into());
            Ok::<_, AuthError>((
                session,
                Login { chosen, client_secret, metadata, resource, credentials: None },
            ))
        };
        let (session, login) = begin.await.map_err(|error| explained(capsule, http.explain(&error)))?;
        Ok(PendingLogin { session, credentials, http, login })
    }

    /// Completes `pending` with the address that the browser was sent back to.
    pub async fn finish(
        &self,
        caller: &Caller,
        capsule: &Active,
        pending: PendingLogin,
        redirected: &str,
    ) -> Result<(), Error> {
        let PendingLogin { session, credentials, http, mut login } = pending;
        let parameter = |name: &str| {
            Some(Url::parse(redirected).ok()?.query_pairs().find(|(key, _)| key == name)?.1.into_owned())
        };
        if let Some(error) = parameter("error") {
            return Err(failed(
                capsule,
                format!("it was refused: {error} {}", parameter("error_description").unwrap_or_default()),
            ));
        }
        let exchange = async { session.handle_callback_url(redirected).await.and(credentials.load().await) };
        login.credentials = exchange.await.map_err(|error| explained(capsule, http.explain(&error)))?;
        self.cells.state.record_change(
            caller,
            &capsule.manifest().name,
            "login",
            &login.metadata.token_endpoint,
            "",
        )?;
        self.edit(capsule, |file| {
            let tokens =
                file.seal(&capsule.config, "the login", &serde_json::to_string(&login).unwrap_or_default())?;
            file.logins
                .insert(caller.principal.clone(), StoredLogin { since: jiff::Timestamp::now(), tokens });
            file.challenges.remove(&caller.principal);
            Ok(())
        })
    }

    /// Deletes `caller`'s tokens, which ends the sessions that use them. Says whether there were any.
    pub fn log_out(&self, caller: &Caller, capsule: &Active) -> Result<bool, Error> {
        self.cells.state.record_change(caller, &capsule.manifest().name, "logout", &caller.principal, "")?;
        self.edit(capsule, |file| Ok(file.logins.remove(&caller.principal).is_some()))
    }

    /// The tokens of `caller`'s session with `capsule`.
    pub(crate) fn tokens(&self, caller: &Caller, capsule: &Arc<Active>) -> TokenSource {
        let (logins, caller, capsule) = (self.clone(), caller.clone(), capsule.clone());
        Arc::new(move |rejection| {
            let (logins, caller, capsule) = (logins.clone(), caller.clone(), capsule.clone());
            // A refresh token is good once, so its successor must be stored even if the call is cancelled.
            let task = tokio::spawn(async move {
                logins.token(&caller, &capsule, rejection).await.map_err(|error| error.to_string())
            });
            Box::pin(async { task.await.map_err(|error| error.to_string())? })
        })
    }

    async fn token(
        &self,
        caller: &Caller,
        capsule: &Active,
        rejection: Option<Rejection>,
    ) -> Result<Option<String>, Error> {
        let (folder, principal) = (&capsule.config.stores.own, &caller.principal);
        let stored = || read(&SecretsFile::read(folder)?, principal);
        let Some(Rejection { token: rejected, challenge, needs_login }) = rejection else {
            return Ok(stored()?.and_then(|login| login.access_token()));
        };
        let _alone = lock(folder).await.map_err(cannot("lock", folder))?;
        if let Some(mut login) = stored()?.filter(|_| !needs_login) {
            // Another process may have refreshed it meanwhile.
            if login.access_token() != rejected {
                return Ok(login.access_token());
            }
            let http = BrokeredClient::new(&self.cells, caller, capsule);
            match refresh(&mut login, http.clone()).await {
                Ok(()) => {
                    self.edit(capsule, |file| {
                        let StoredLogin { since, tokens } = file
                            .logins
                            .remove(principal)
                            .ok_or_else(|| failed(capsule, "it was logged out"))?;
                        let value = serde_json::to_string(&login).unwrap_or_default();
                        let tokens = file.seal_refreshed(&capsule.config, "the login", &value, &tokens)?;
                        file.logins.insert(principal.clone(), StoredLogin { since, tokens });
                        Ok(())
                    })?;
                    return Ok(login.access_token());
                }
                Err(AuthError::AuthorizationRequired | AuthError::TokenRefreshRejected(_)) => {}
                Err(error) => return Err(explained(capsule, http.explain(&error))),
            }
        }
        self.edit(capsule, |file| {
            Ok(file.challenges.insert(principal.clone(), format!("{challenge:.4096}")))
        })?;
        Err(Error::LoginNeeded { capsule: capsule.manifest().name.clone(), principal: principal.clone() })
    }

    fn edit<T>(
        &self,
        capsule: &Active,
        change: impl FnOnce(&mut SecretsFile) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _alone = PolicyEdit::begin(&self.cells.state.folders)?;
        let mut file = SecretsFile::read(&capsule.config.stores.own)?;
        let outcome = change(&mut file)?;
        file.write().map(|()| outcome)
    }
}

async fn refresh(login: &mut Login, http: Arc<BrokeredClient>) -> Result<(), AuthError> {
    let (credentials, store) =
        (login.credentials.clone().ok_or(AuthError::AuthorizationRequired)?, InMemoryCredentialStore::new());
    let mut client = OAuthClientConfig::new(&credentials.client_id, &login.resource);
    client.client_secret.clone_from(&login.client_secret);
    store.save(credentials).await?;
    let mut manager = AuthorizationManager::new_with_oauth_http_client(&login.resource, http).await?;
    manager.set_credential_store(store.clone());
    manager.set_metadata(login.metadata.clone());
    manager.configure_client(client)?;
    manager.refresh_token().await?;
    login.credentials = store.load().await?;
    Ok(())
}

fn read(file: &SecretsFile, principal: &Principal) -> Result<Option<Login>, Error> {
    let text = file.logins.get(principal).map(|login| file.open(&login.tokens)).transpose()?;
    Ok(text.and_then(|text| serde_json::from_str(&text).ok()))
}

/// Held by the one process that is refreshing a token of the installation in `folder`.
async fn lock(folder: &std::path::Path) -> std::io::Result<std::fs::File> {
    capsule_os::paths::create_private(folder)?;
    let file = std::fs::File::create(folder.join("login.lock"))?;
    tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await?
}

fn failed(capsule: &Active, why: impl ToString) -> Error {
    explained(capsule, (why.to_string(), None))
}

fn explained(capsule: &Active, (why, private): (String, Option<capsule_policy::Endpoint>)) -> Error {
    let why = EscapedLines(why.trim_end()).to_string();
    Error::Login { capsule: capsule.manifest().name.clone(), why, private }
}
