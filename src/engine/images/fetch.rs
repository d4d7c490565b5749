//! Fetches images, only from the hosts that the operator allows.

use super::image::Source;
use super::{Downloads, Image, ImageFault};
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use std::collections::hash_map::Entry;
use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

/// For all of one image, with its redirects.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

/// A host that images may be fetched from: `NAME` or `*.DOMAIN`, with `:PORT` unless that is the
/// usual one.
#[derive(Clone, Debug)]
pub struct Host {
    name: String,
    /// Whether it stands for the names under its own.
    is_domain: bool,
    port: Option<u16>,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Host, &'static str> {
        const FORM: &str = "a host is NAME, NAME:PORT or *.DOMAIN, with no scheme or path";
        let domain = text.trim().strip_prefix("*.");
        let text = domain.unwrap_or(text.trim());
        // A known scheme would drop its usual port.
        let port = Url::parse(&format!("any://{text}")).or(Err(FORM))?.port();
        let url = Url::parse(&format!("http://{text}")).or(Err(FORM))?;
        let name = url.host_str().filter(|_| !text.contains(['*', '/', '@', '?', '#']));
        Ok(Host { name: name.ok_or(FORM)?.into(), is_domain: domain.is_some(), port })
    }
}

impl Host {
    fn allows(&self, url: &Url) -> bool {
        let is_named = match self.is_domain {
            true => url.domain().is_some_and(|name| name.ends_with(&format!(".{}", self.name))),
            false => url.host_str() == Some(&self.name),
        };
        is_named && [url.port(), url.port_or_known_default()].contains(&self.port)
    }
}

pub struct Fetcher {
    hosts: Arc<[Host]>,
    client: Client,
}

impl Fetcher {
    pub fn new(hosts: Vec<Host>) -> Result<Fetcher, String> {
        let hosts: Arc<[Host]> = hosts.into();
        let allowed = hosts.clone();
        let redirects = Policy::custom(move |attempt| match check(&allowed, attempt.url()) {
            Err(fault) => attempt.error(fault),
            Ok(()) => Policy::limited(MAX_REDIRECTS).redirect(attempt),
        });
        // Wikimedia, for one, turns away a client without a name.
        let name = concat!("tokenloom/", env!("CARGO_PKG_VERSION"));
        let client = Client::builder().user_agent(name).referer(false).redirect(redirects);
        Ok(Fetcher { hosts, client: client.timeout(TIMEOUT).build().map_err(explain)? })
    }

    /// Replaces a link with its file, of which it reads only until that has over `limit` bytes.
    pub async fn resolve(
        &self,
        image: Image,
        limit: usize,
        downloads: &mut Downloads,
    ) -> Result<Image, ImageFault> {
        let Source::Link(url) = &image.source else { return Ok(image) };
        let file = match downloads.entry(url.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.download(url, limit).await?),
        };
        Ok(Image { source: Source::File(file.clone()), ..image })
    }

    async fn download(&self, url: &str, limit: usize) -> Result<Arc<[u8]>, ImageFault> {
        let url = Url::parse(url).or(Err(ImageFault::Url))?;
        check(&self.hosts, &url)?;
        let read = async {
            let mut response = self.client.get(url).send().await?.error_for_status()?;
            let mut file = Vec::new();
            while file.len() <= limit
                && let Some(chunk) = response.chunk().await?
            {
                file.extend_from_slice(&chunk);
            }
            Ok(file.into())
        };
        read.await.map_err(|error| ImageFault::Fetch(explain(error)))
    }
}

fn check(hosts: &[Host], url: &Url) -> Result<(), ImageFault> {
    let name = url.host_str().filter(|_| matches!(url.scheme(), "http" | "https"));
    let name = name.ok_or(ImageFault::Url)?;
    if hosts.iter().any(|host| host.allows(url)) {
        return Ok(());
    }
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Err(ImageFault::Host(format!("{name}{port}")))
}

/// With the causes, and without the URL, which may hold a secret.
fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_matched_whole_and_with_its_port() {
        let hosts = ["A.example", " *.b.example", "c.example:8080", "d.example:443"];
        let hosts = hosts.map(|host| host.parse().unwrap());
        let allows = |url: &str| check(&hosts, &url.parse().unwrap()).is_ok();
        let allowed = "http://a.example/x HTTPS://A.EXAMPLE:443 https://x.y.b.example \
            http://c.example:8080 https://d.example";
        let refused = "http://a.example:81 ftp://a.example http://x.a.example http://b.example \
            http://xb.example http://a.example@e.example http://a.example.e.example \
            http://c.example http://d.example";
        allowed.split(' ').for_each(|url| assert!(allows(url), "{url}"));
        refused.split(' ').for_each(|url| assert!(!allows(url), "{url}"));
    }

    #[test]
    fn only_a_host_is_taken_for_one() {
        for text in ["", "*", "*.", "https://a.example", "a.example/x", "a.*.example", "a:b"] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }
}
