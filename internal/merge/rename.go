package merge

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// renaming is a member's tools or prompts, and the same under their merged
// names as one text, with commas between.
type renaming struct {
	items []string
	text  string
}

// renamed has the text of each offering that is not empty. Lists seldom change,
// so a member's last text is used again if it was made from the same items.
func (r *roster) renamed(list wire.List, offerings []offering) []string {
	texts := make([]string, 0, len(offerings))
	for _, o := range offerings {
		key := listKey{o.server, list.Items}
		stored, _ := r.renamings.Load(key)
		last, _ := stored.(*renaming)
		if last == nil || !slices.Equal(last.items, o.items) {
			last = &renaming{o.items, rename(o)}
			r.renamings.Store(key, last)
		}
		if last.text != "" {
			texts = append(texts, last.text)
		}
	}
	return texts
}

func rename(o offering) string {
	prefix := strings.TrimSuffix(wire.Quote(o.server+separator), `"`)
	var pieces []string
	for _, item := range o.items {
		if name := gjson.Get(item, "name"); name.Type == gjson.String {
			pieces = append(pieces, ",", item[:name.Index], prefix, item[name.Index+1:])
		}
	}
	return strings.TrimPrefix(strings.Join(pieces, ""), ",")
}
