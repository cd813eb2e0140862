// The certificate authorities that TLS trusts when the user names none.
#pragma once

#include <unistd.h>

#include <string>

namespace graft::net {

// Returns the path of the system's CA bundle, or "" if there is none. libcurl's default bundle is a poor substitute: it
// lies in the build environment, which may be gone, and it lacks the authorities that an administrator has added.
inline std::string system_certificates() {
  for (const char* bundle : {"/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
                             "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat, Fedora, Amazon
                             "/etc/ssl/ca-bundle.pem",                             // SUSE
                             "/etc/ssl/cert.pem"}) {
    if (access(bundle, R_OK) == 0) return bundle;
  }
  return {};
}

}  // namespace graft::net
