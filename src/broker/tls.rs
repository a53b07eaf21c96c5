//! Certificates for `amqps://`.

use std::sync::Arc;

use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::AMQPScheme;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

use super::{Broker, Source};
use crate::error::ConfigError;

impl Broker {
    /// Trusts the certificate authorities in `pem`, as well as the system's.
    ///
    /// ```no_run
    /// use lapin_outbox::Broker;
    /// use std::fs::read;
    ///
    /// let broker = Broker::url("amqps://rabbit.internal")?
    ///     .with_ca(read("ca.pem")?)?
    ///     .with_client_certificate(read("client.pem")?, read("client.key")?)?;
    /// # Ok::<(), lapin_outbox::BoxError>(())
    /// ```
    pub fn with_ca(self, pem: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        let pem = certificates(pem.as_ref(), "the CA must be one or more PEM certificates")?;
        self.with_tls(|tls| tls.cert_chain = Some(String::from_utf8_lossy(pem).into_owned()))
    }

    /// Presents a certificate, or a chain that starts with it, to the broker. To log in with it
    /// too, add `?auth_mechanism=external` to the URL.
    pub fn with_client_certificate(
        self,
        certificate_pem: impl AsRef<[u8]>,
        key_pem: impl AsRef<[u8]>,
    ) -> Result<Self, ConfigError> {
        let pem = certificates(certificate_pem.as_ref(), "the client certificate must be PEM")?;
        let key = without_bom(key_pem.as_ref());
        PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            ConfigError::Tls("the client key must be a PEM private key with no password")
        })?;
        let identity = OwnedIdentity::PKCS8 { pem: pem.to_vec(), key: key.to_vec() };
        self.with_tls(|tls| tls.identity = Some(identity))
    }

    /// Refuses any `amqp://` URL, so that a caller who gives certificates never sends plain text.
    fn with_tls(mut self, change: impl FnOnce(&mut OwnedTLSConfig)) -> Result<Self, ConfigError> {
        match &mut self.0 {
            Source::Urls(uris, tls) if uris.iter().all(|uri| uri.scheme == AMQPScheme::AMQPS) => {
                change(Arc::make_mut(tls));
                Ok(self)
            }
            _ => Err(ConfigError::Tls("certificates need every URL to start with amqps://")),
        }
    }
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates<'a>(pem: &'a [u8], complaint: &'static str) -> Result<&'a [u8], ConfigError> {
    let pem = without_bom(pem);
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(pem),
        _ => Err(ConfigError::Tls(complaint)),
    }
}
