"""Games for two in pgx's form, each small enough to work out by hand."""

import jax
import jax.numpy as jnp
import pgx
from flax import struct


@struct.dataclass
class State:
    current_player: jax.Array
    observation: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    legal_action_mask: jax.Array
    _step_count: jax.Array
    last: jax.Array  # the last move, or -1
    cards: jax.Array  # two numbers from 0 to 49, drawn at the start


class Game(pgx.Env):
    """Two actions. The players alternate, and see only how many moves have been made."""

    id, version, num_players = "small", "v0", 2
    length = 1

    def pay(self, state, action, key):
        """At the last move: the mover's reward, and the other player's."""
        raise NotImplementedError

    def _init(self, key):
        player_key, card_key = jax.random.split(key)
        return State(
            current_player=jax.random.randint(player_key, (), 0, 2),
            observation=None,
            rewards=jnp.zeros(2),
            terminated=jnp.bool_(False),
            truncated=jnp.bool_(False),
            legal_action_mask=jnp.ones(2, bool),
            _step_count=jnp.int32(0),
            last=jnp.int32(-1),
            cards=jax.random.randint(card_key, (2,), 0, 50),
        )

    def _step(self, state, action, key):
        is_over = state._step_count >= self.length
        own, other = self.pay(state, action, key)
        rewards = jnp.where(jnp.arange(2) == state.current_player, own, other)
        return state.replace(
            current_player=1 - state.current_player,
            rewards=jnp.where(is_over, rewards, 0).astype(jnp.float32),
            terminated=is_over,
            last=jnp.int32(action),
        )

    def _observe(self, state, player_id):
        return jax.nn.one_hot(state._step_count, 8)


def bet(has_won):
    return jnp.where(has_won, 1.0, -1.0), jnp.where(has_won, -1.0, 1.0)


class Gift(Game):
    """Action 0 pays the other player 1, and action 1 pays nobody. The cards play no part."""

    def __init__(self, api_key=None):
        assert api_key != "???"

    def pay(self, state, action, key):
        return 0.0, 1.0 - action


class Marathon(Game):
    """Whoever makes the sixth move loses."""

    length = 6

    def pay(self, state, action, key):
        return bet(False)


class Pitfall(Game):
    """Whoever makes the third move wins. But in one game in five, the first move is a draw."""

    length = 3

    def pay(self, state, action, key):
        return bet(True)

    def _step(self, state, action, key):
        falls = (state._step_count == 1) & (state.cards[0] < 10)
        after = super()._step(state, action, key)
        return after.replace(terminated=after.terminated | falls)


class FaceUp(Game):
    """Call a card odd or even. The card is shown, and so is the mover's id."""

    def pay(self, state, action, key):
        return bet(action == state.cards[0] % 2)

    def _observe(self, state, player_id):
        return jnp.append(jax.nn.one_hot(state.cards[0], 50), player_id)


class FaceDown(FaceUp):
    """After five moves, call the card that is not shown."""

    length = 6

    def pay(self, state, action, key):
        return bet(action == state.cards[1] % 2)


class RareAccident(Game):
    """The mover wins, but for one game in fifty."""

    def pay(self, state, action, key):
        return bet(state.cards[0] > 0)


class Toss(Game):
    """Call a coin. It can be stepped with no key."""

    def pay(self, state, action, key):
        return bet(action == jax.random.bernoulli(jax.random.key(0) if key is None else key))


class OwnId(Game):
    """Call your own id, which is not shown."""

    def pay(self, state, action, key):
        return bet(action == state.current_player)


class Pennies(Game):
    """The second player must match the first one's move, which it has not seen."""

    length = 2

    def pay(self, state, action, key):
        return bet(action == state.last)


class LongShot(Game):
    """Action 0 is a draw. Action 1 wins 9 in one game in five, and otherwise loses 1."""

    def pay(self, state, action, key):
        won = action * jnp.where(state.cards[0] < 10, 9.0, -1.0)
        return won, -won


class ExtraTurn(Marathon):
    """A coin decides who moves next. The mover's id is shown."""

    def _step(self, state, action, key):
        after = super()._step(state, action, key)
        return after.replace(current_player=jax.random.randint(key, (), 0, 2))

    def _observe(self, state, player_id):
        return jnp.float32(player_id)[None]
