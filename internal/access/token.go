package access

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/modelcontextprotocol/go-sdk/auth"
	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
)

const (
	maxCachedTokens = 10_000
	issuerTimeout   = 10 * time.Second
)

var (
	errIssuerDown = errors.New("the token cannot be checked, because its issuer is not available; try again shortly")
	errExpired    = errors.New("the token has expired")
	errInvalid    = errors.New("the token is not a JWT that this endpoint's issuer has signed")
	errNoSubject  = errors.New("the token names no subject")
)

// signingAlgorithms are the asymmetric ones: no "none", and no shared secret.
var signingAlgorithms = []string{
	oidc.RS256, oidc.RS384, oidc.RS512, oidc.PS256, oidc.PS384, oidc.PS512, oidc.ES256, oidc.ES384, oidc.ES512, oidc.EdDSA,
}

// grant is what a verified token says.
type grant struct {
	user     string
	audience []string
	scopes   []string
	expiry   time.Time
}

// verifier checks the signature, issuer and expiry of tokens, once for each.
type verifier struct {
	issuer    string
	client    *http.Client
	logger    *zap.Logger
	discovery singleflight.Group
	jwt       atomic.Pointer[oidc.IDTokenVerifier]

	mu     sync.RWMutex
	grants map[digest]*grant
}

func newVerifier(issuer string, logger *zap.Logger) *verifier {
	paced := pacedTransport{rate.NewLimiter(2, 10)}
	return &verifier{issuer: issuer, logger: logger, grants: map[digest]*grant{}, client: &http.Client{Transport: paced, Timeout: issuerTimeout}}
}

func (v *verifier) verify(ctx context.Context, token string, sum digest) (*grant, error) {
	v.mu.RLock()
	g := v.grants[sum]
	v.mu.RUnlock()
	if g == nil {
		var err error
		if g, err = v.parse(ctx, token); err != nil {
			return nil, err
		}
		v.remember(sum, g)
	}
	if time.Now().After(g.expiry) {
		return nil, errExpired
	}
	return g, nil
}

func (v *verifier) parse(ctx context.Context, token string) (*grant, error) {
	jwt := v.jwt.Load()
	if jwt == nil {
		if _, err, _ := v.discovery.Do("", func() (any, error) { return nil, v.discover(context.WithoutCancel(ctx)) }); err != nil {
			v.logger.Error("cannot read the OAuth issuer's metadata", zap.String("issuer", v.issuer), zap.Error(err))
			return nil, errIssuerDown
		}
		jwt = v.jwt.Load()
	}
	verified, err := jwt.Verify(ctx, token)
	if _, expired := errors.AsType[*oidc.TokenExpiredError](err); expired {
		return nil, errExpired
	}
	var claims struct {
		ClientID string    `json:"client_id"`
		Scope    scopeList `json:"scope"`
		SCP      scopeList `json:"scp"`
	}
	if err == nil {
		err = verified.Claims(&claims)
	}
	if err != nil {
		v.logger.Debug("refused a token", zap.Error(err))
		return nil, errInvalid
	}
	user := cmp.Or(verified.Subject, claims.ClientID)
	if user == "" {
		return nil, errNoSubject
	}
	return &grant{user, verified.Audience, append(claims.Scope, claims.SCP...), verified.Expiry}, nil
}

// discover finds the issuer's keys. The key set fetches them again whenever a
// signature does not match, so they may rotate.
func (v *verifier) discover(ctx context.Context) error {
	meta, err := auth.GetAuthServerMetadata(ctx, v.issuer, v.client)
	if err != nil {
		return err
	}
	if meta == nil {
		return errors.New("it publishes neither OAuth nor OpenID Connect metadata; check the URL after `auth oauth`")
	}
	if u, err := url.Parse(meta.JWKSURI); err != nil || !isSecure(u) {
		return errors.New("it gives no https jwks_uri, which is needed to check signatures")
	}
	keys := oidc.NewRemoteKeySet(oidc.ClientContext(context.Background(), v.client), meta.JWKSURI)
	// The audience depends on the request, so it is checked for each one.
	v.jwt.Store(oidc.NewVerifier(meta.Issuer, keys, &oidc.Config{SkipClientIDCheck: true, SupportedSigningAlgs: signingAlgorithms}))
	return nil
}

func (v *verifier) remember(sum digest, g *grant) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(v.grants) >= maxCachedTokens {
		// Dropping half at once keeps the cost for each token constant.
		maps.DeleteFunc(v.grants, func(digest, *grant) bool { return len(v.grants) > maxCachedTokens/2 })
	}
	v.grants[sum] = g
}

// scopeList reads scopes in both forms that issuers use: a string of words, or an array.
type scopeList []string

func (s *scopeList) UnmarshalJSON(data []byte) error {
	var words string
	if json.Unmarshal(data, &words) == nil {
		*s = strings.Fields(words)
		return nil
	}
	return json.Unmarshal(data, (*[]string)(s))
}

// pacedTransport keeps a flood of bad tokens from becoming a flood of requests
// to the issuer. Callers share the one request that is waiting.
type pacedTransport struct{ limiter *rate.Limiter }

func (t pacedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if err := t.limiter.Wait(r.Context()); err != nil {
		return nil, err
	}
	return http.DefaultTransport.RoundTrip(r)
}
