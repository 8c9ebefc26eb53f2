name: support
instructions: |
  You are the order support agent for the customer {{user}}. Look orders up before you answer.
  If you cannot tell which order is meant, call ask_user. Refund an order only if it arrived damaged.

provider: openai
model: "${SUPPORT_MODEL:-gpt-5-mini}"  # It must read images.
base_url: "${SUPPORT_MODEL_URL:-https://api.openai.com/v1}"

connections:
  shop:
    http:
      base_url: "${SHOP_URL:-http://127.0.0.1:8001}"
      auth: {type: bearer, token: "{{secrets.shop_token}}"}
      operations:
        list_orders:
          path: /orders
          description: List the customer's orders.
        refund_order:
          method: POST
          path: /orders/{order_id}/refund
          description: Refund an order in full.
tools: [shop.list_orders, shop.refund_order]

ask_user: true
memory_key: "{{user}}"
policy:
  rules:
    - {side_effect: write, action: require_approval, reason: A refund cannot be undone.}
user_budget: {max_cost_usd: 5, period: month}
budget:
  prices: {gpt-5-mini: {input: 0.25, output: 2.00}}  # Needed only behind a URL other than OpenAI's.
