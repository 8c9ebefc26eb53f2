openapi: 3.0.3
paths:
  /pets:
    post:
      operationId: addPet
      requestBody:
        content:
          application/json:
            schema:
              oneOf: [$ref: "#/components/schemas/Cat", $ref: "#/components/schemas/Dog"]
              discriminator: {propertyName: kind, mapping: {feline: "#/components/schemas/Cat"}}
  /books:
    post:
      operationId: addBook
      requestBody:
        content:
          application/xml:
            schema: {properties: {title: {type: string, description: The title.}}, xml: {name: book}}
  /invites:
    post:
      operationId: invite
      requestBody:
        content:
          application/json:
            schema: {oneOf: [$ref: "#/components/schemas/Dog", properties: {name: {type: string}}]}
          multipart/form-data:
            schema: {oneOf: [properties: {attachment: {type: string, format: binary}}]}
  /payments:
    post:
      operationId: pay
      parameters: [{name: X-Idempotency-Key, in: header, schema: {type: string}}]
  /files/{path}:
    get:
      operationId: getFile
      parameters: [{name: path, in: path, x-multi-segment: true, schema: {type: string}}]
components:
  schemas:
    Cat: {properties: {kind: {type: string}, lives: {type: integer, maximum: +9}}}
    Dog: {properties: {kind: {type: string}}}
