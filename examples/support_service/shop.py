"""The backend that the agent calls. A token gives access to one tenant's orders, which are kept in memory."""

from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel


class Order(BaseModel):
    id: str
    item: str
    price_usd: float
    is_refunded: bool = False


ORDERS_BY_TOKEN = {
    "shop-token-acme": [
        Order(id="A-1", item="Desk lamp", price_usd=40),
        Order(id="A-2", item="Floor lamp", price_usd=95),
    ],
    "shop-token-globex": [Order(id="G-1", item="Office chair", price_usd=210)],
}

app = FastAPI(title="Shop")


async def get_tenant_orders(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> list[Order]:
    if credentials.credentials not in ORDERS_BY_TOKEN:
        raise HTTPException(401, "The token is invalid.")
    return ORDERS_BY_TOKEN[credentials.credentials]


TenantOrders = Annotated[list[Order], Depends(get_tenant_orders)]


@app.get("/orders")
async def list_orders(orders: TenantOrders) -> list[Order]:
    return orders


@app.post("/orders/{order_id}/refund")
async def refund_order(order_id: str, orders: TenantOrders) -> Order:
    order = next((order for order in orders if order.id == order_id), None)
    if order is None:
        raise HTTPException(404, f"There is no order {order_id}.")
    if order.is_refunded:
        raise HTTPException(409, f"Order {order_id} is already refunded.")
    order.is_refunded = True
    return order
