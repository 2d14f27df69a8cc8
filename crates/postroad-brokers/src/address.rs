//! The URL of a server. No error quotes it, since any part may be a secret.

use percent_encoding::percent_decode_str;
use postroad_core::BoxError;
use url::Url;

const TLS_PARAMETERS: [&str; 3] = ["ca", "cert", "key"];

#[derive(Clone)]
pub struct Address {
    pub url: Url,
    pub is_tls: bool,
}

impl Address {
    /// Refuses parameters that are not `known`.
    pub fn parse(url: &str, is_tls: bool, known: &[&str]) -> Result<Self, BoxError> {
        let address = Self { url: Url::parse(url)?, is_tls };
        if address.url.fragment().is_some() || address.url.path().contains('@') {
            return Err("percent-encode the special characters in it".into());
        }
        let known = [known, if is_tls { &TLS_PARAMETERS } else { &[] }].concat();
        if address.url.query_pairs().any(|(name, _)| !known.contains(&&*name)) {
            return Err(format!("its scheme takes only the parameters {known:?}").into());
        }
        if address.parameter("cert").is_some() != address.parameter("key").is_some() {
            return Err("give both `cert` and `key`, or neither".into());
        }
        Ok(address)
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).into_iter().next()
    }

    pub fn parameters(&self, name: &str) -> Vec<String> {
        self.url.query_pairs().filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()).collect()
    }

    pub fn required(&self, name: &str) -> Result<String, BoxError> {
        let value = self.parameter(name).filter(|value| !value.is_empty());
        Ok(value.ok_or_else(|| format!("it names no {name}: add ?{name}=NAME"))?)
    }

    /// The value of a parameter, which is the first of `values` unless it says otherwise.
    pub fn choice(&self, name: &str, values: &[&'static str]) -> Result<&'static str, BoxError> {
        let given = self.parameter(name);
        let chosen = values.iter().find(|value| given.as_ref().is_none_or(|given| given == *value));
        Ok(chosen.ok_or_else(|| format!("its `{name}` must be one of {values:?}"))?)
    }

    /// How many messages a broker may send ahead of their acknowledgements. By default two batches, so that the next
    /// arrives while one is stored.
    pub fn prefetch(&self) -> Result<u16, BoxError> {
        let given = self.parameter("prefetch").map_or(Some(1_000), |number| number.parse().ok());
        Ok(given.filter(|number| *number > 0).ok_or("its `prefetch` must be from 1 to 65535")?)
    }

    pub fn host(&self) -> Result<String, BoxError> {
        let host = self.url.host_str().filter(|host| !host.is_empty()).ok_or("it names no host")?;
        Ok(host.trim_matches(['[', ']']).into())
    }

    /// The user and the password, if it has either.
    pub fn login(&self) -> Option<(String, String)> {
        let plain = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = (plain(self.url.username()), plain(self.url.password().unwrap_or_default()));
        Some(login).filter(|(user, password)| !(user.is_empty() && password.is_empty()))
    }

    /// It without its login, and with only these parameters.
    pub fn shown(&self, parameters: &[&str]) -> String {
        let url = &self.url;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let named = url.query_pairs().filter(|(name, _)| parameters.contains(&&**name));
        let query = Vec::from_iter(named.map(|(name, value)| format!("{name}={value}"))).join("&");
        let (host, mark) = (url.host_str().unwrap_or_default(), if query.is_empty() { "" } else { "?" });
        format!("{}://{host}{port}{}{mark}{query}", url.scheme(), url.path())
    }
}

impl std::fmt::Debug for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.shown(&[]))
    }
}
