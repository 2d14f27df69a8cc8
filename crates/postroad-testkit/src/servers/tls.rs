//! A certificate for a test server, from an authority made for it alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::programs::run;
use super::sandbox::Sandbox;

pub(super) const CA_FILE: &str = "data/ca.crt";

/// Spelled out, because systems differ in their defaults, and rustls refuses a server certificate
/// that is also an authority or that has no alternative name.
const CONFIG: &str = "
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[server]
basicConstraints = critical, CA:FALSE
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = DNS:localhost, IP:127.0.0.1
";

/// Leaves the certificate and its key where PostgreSQL looks by default.
pub(super) fn certify(sandbox: &Sandbox, openssl: &Path) {
    sandbox.write("openssl.cnf", CONFIG);
    let request = "req -config openssl.cnf -newkey rsa:2048 -nodes -sha256";
    for arguments in [
        format!("{request} -subj /CN=authority -keyout ca.key -x509 -extensions authority -out {CA_FILE}"),
        format!("{request} -subj /CN=localhost -keyout data/server.key -out server.csr"),
        format!(
            "x509 -req -in server.csr -CA {CA_FILE} -CAkey ca.key -set_serial 1 -sha256 \
             -extfile openssl.cnf -extensions server -out data/server.crt"
        ),
    ] {
        run(sandbox.command(openssl).args(arguments.split(' ')));
    }
    // PostgreSQL refuses a key that others can read, which is how LibreSSL leaves it.
    fs::set_permissions(sandbox.path("data/server.key"), Permissions::from_mode(0o600))
        .expect("cannot protect the server's key");
}
