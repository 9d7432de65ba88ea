// Package issuer is as much of an OAuth issuer as a resource server sees, for
// the benchmark and the examples' tests.
package issuer

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

// Start serves an issuer's metadata and key on loopback, and signs a token that
// is good for an hour. The caller closes the server.
func Start(audience, scope string) (server *httptest.Server, token string, err error) {
	private, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return nil, "", err
	}
	key := jose.JSONWebKey{Key: private, KeyID: "only", Algorithm: string(jose.RS256), Use: "sig"}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)
	if err != nil {
		return nil, "", err
	}

	server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/keys" {
			_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}})
			return
		}
		_, _ = fmt.Fprintf(w, `{"issuer":"%s","jwks_uri":"%[1]s/keys","authorization_endpoint":"%[1]s/authorize","token_endpoint":"%[1]s/token",`+
			`"response_types_supported":["code"],"code_challenge_methods_supported":["S256"],"id_token_signing_alg_values_supported":["RS256"]}`, "http://"+r.Host)
	}))
	claims := struct {
		jwt.Claims
		Scope string `json:"scope,omitempty"`
	}{jwt.Claims{Issuer: server.URL, Subject: "ada", Audience: jwt.Audience{audience}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour))}, scope}
	if token, err = jwt.Signed(signer).Claims(claims).Serialize(); err != nil {
		server.Close()
	}
	return server, token, err
}
