package session

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// Clients and storage hold these formats, so a change needs a new version
// beside the old. An id is idPrefix and then, in base64url, an AES-256-GCM
// nonce and the sealed form of: the time of issue, as 8 bytes of Unix seconds,
// and the parameters of initialize.
const (
	idPrefix   = "v1."
	keyVersion = 1
	keyPath    = "mcp_upstream/session_key.json"
	// revokedPath has a folder for each day of issue, with a file for each deleted id.
	revokedPath = "mcp_upstream/deleted_sessions"

	// idLife is how long an id can rebuild its session, and so how long its deletion is kept.
	idLife = 30 * 24 * time.Hour
	// maxSealed keeps an id well inside the limits that proxies set on headers.
	maxSealed = 1024
)

var (
	errUnknownID = errors.New("not a session id of this endpoint and user")
	idEncoding   = base64.RawURLEncoding.Strict()
)

type storedKey struct {
	Version int    `json:"version"`
	Key     []byte `json:"key"`
}

// IDs seals a client's handshake into its session id, so that any gateway with
// the same storage can rebuild the session.
type IDs struct {
	storage certmagic.Storage

	mu    sync.Mutex
	aead  cipher.AEAD
	swept time.Time
}

// NewIDs uses the key in storage, which it reads or makes at first use.
func NewIDs(storage certmagic.Storage) *IDs { return &IDs{storage: storage} }

func (ids *IDs) cipher(ctx context.Context) (cipher.AEAD, error) {
	ids.mu.Lock()
	defer ids.mu.Unlock()
	if ids.aead != nil {
		return ids.aead, nil
	}
	data, err := ids.storage.Load(ctx, keyPath)
	if errors.Is(err, fs.ErrNotExist) {
		data, err = ids.makeKey(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", keyPath, err)
	}
	var stored storedKey
	if json.Unmarshal(data, &stored) != nil || stored.Version != keyVersion || len(stored.Key) != 32 {
		return nil, fmt.Errorf("%s is damaged or from a later release; restore it, or delete it to end all sessions", keyPath)
	}
	block, err := aes.NewCipher(stored.Key)
	if err == nil {
		ids.aead, err = cipher.NewGCMWithRandomNonce(block)
	}
	return ids.aead, err
}

func (ids *IDs) makeKey(ctx context.Context) (data []byte, err error) {
	const lock = "mcp_upstream_session_key"
	if err := ids.storage.Lock(ctx, lock); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, ids.storage.Unlock(context.WithoutCancel(ctx), lock)) }()
	if data, err = ids.storage.Load(ctx, keyPath); !errors.Is(err, fs.ErrNotExist) {
		return data, err // another node was first
	}
	stored := storedKey{Version: keyVersion, Key: make([]byte, 32)}
	_, _ = rand.Read(stored.Key) // it cannot fail
	if data, err = json.Marshal(stored); err != nil {
		return nil, err
	}
	return data, ids.storage.Store(ctx, keyPath, data)
}

func binding(name, user string) []byte { return fmt.Appendf(nil, "%s%q%q", idPrefix, name, user) }

func (ids *IDs) issue(ctx context.Context, name, user string, hello *wire.Message) (string, error) {
	aead, err := ids.cipher(ctx)
	if err != nil {
		return "", err
	}
	plain := append(binary.BigEndian.AppendUint64(nil, uint64(time.Now().Unix())), essentials(hello)...)
	return idPrefix + idEncoding.EncodeToString(aead.Seal(nil, nil, plain, binding(name, user))), nil
}

// essentials are the parameters of hello, or if they are long, what a server most needs of them.
func essentials(hello *wire.Message) string {
	if len(hello.Params()) <= maxSealed {
		return string(hello.Params())
	}
	short := func(path string) string { return wire.Quote(fmt.Sprintf("%.32s", hello.Param(path).Str)) }
	var capabilities []string
	room := maxSealed
	for name, value := range gjson.ParseBytes(hello.Capabilities()).ForEach {
		if member := name.Raw + ":" + value.Raw; len(member) < room {
			capabilities, room = append(capabilities, member), room-len(member)-1
		}
	}
	return wire.Object(
		wire.Member("protocolVersion", short("protocolVersion")),
		wire.Member("capabilities", wire.Object(capabilities...)),
		wire.Member("clientInfo", wire.Object(wire.Member("name", short("clientInfo.name")), wire.Member("version", short("clientInfo.version")))))
}

// unseal returns the parameters in id, and where its deletion would be recorded.
func (ids *IDs) unseal(ctx context.Context, name, user, id string) (params, revoked string, err error) {
	encoded, ok := strings.CutPrefix(id, idPrefix)
	sealed, err := idEncoding.DecodeString(encoded)
	if !ok || err != nil {
		return "", "", errUnknownID
	}
	aead, err := ids.cipher(ctx)
	if err != nil {
		return "", "", err
	}
	plain, err := aead.Open(nil, nil, sealed, binding(name, user))
	if err != nil {
		return "", "", errUnknownID
	}
	issued := time.Unix(int64(binary.BigEndian.Uint64(plain)), 0)
	if time.Since(issued) > idLife {
		return "", "", errUnknownID
	}
	sum := sha256.Sum256(sealed)
	return string(plain[8:]), path.Join(revokedPath, issued.UTC().Format(time.DateOnly), hex.EncodeToString(sum[:16])), nil
}

// open returns the initialize request that id was issued for.
func (ids *IDs) open(ctx context.Context, name, user, id string) (*wire.Message, error) {
	params, revoked, err := ids.unseal(ctx, name, user, id)
	if err != nil {
		return nil, err
	}
	if _, err := ids.storage.Load(ctx, revoked); err == nil {
		return nil, errUnknownID
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return wire.NewRequest(wire.MethodInitialize, params), nil
}

// revoke records that id has been deleted, for this node and for others.
func (ids *IDs) revoke(ctx context.Context, name, user, id string) error {
	_, revoked, err := ids.unseal(ctx, name, user, id)
	if errors.Is(err, errUnknownID) {
		return nil // it is too old to open anyway
	} else if err != nil {
		return err
	}
	ids.sweep(ctx)
	return ids.storage.Store(ctx, revoked, []byte("\n"))
}

// sweep removes the records of ids that have expired, once a day. What it
// cannot remove it meets again.
func (ids *IDs) sweep(ctx context.Context) {
	ids.mu.Lock()
	due := time.Since(ids.swept) > 24*time.Hour
	if due {
		ids.swept = time.Now()
	}
	ids.mu.Unlock()
	if !due {
		return
	}
	days, _ := ids.storage.List(ctx, revokedPath, false)
	for _, day := range days {
		if issued, err := time.Parse(time.DateOnly, path.Base(day)); err == nil && time.Since(issued) > idLife+24*time.Hour {
			_ = ids.storage.Delete(ctx, day)
		}
	}
}
